// The C interface of the native kernels. src/firstlight/backends/cpu/abi.py lists the same functions.
#pragma once
#include "layouts.h"

#define FL_EXPORT extern "C" __attribute__((visibility("default")))

// Weights and cached keys lie in strips of 16 outputs, [depth / 2][16][2]. The four strips of a panel of weights
// take turns, a cache line each, so that a product reads memory as one stream.
constexpr int FL_LINE = 64;

FL_EXPORT int64_t fl_abi_version();
// Null if the library was built without that instruction set, or this CPU lacks it.
FL_EXPORT const void* fl_kernels(const char* instruction_set);
// Null if the threads cannot be started.
FL_EXPORT void* fl_pool_create(int64_t threads);
FL_EXPORT void fl_pool_destroy(void* pool);
// From any thread. 0 lets tasks run, 1 makes them wait, and 2 skips them.
FL_EXPORT void fl_pool_gate(void* pool, int64_t gate);
// One CPU for each thread.
FL_EXPORT void fl_pool_pin(void* pool, const int32_t* cpus);
// Logs a zero for each op, then how many tasks each of its jobs has. entries[0] counts the others. Null ends it.
FL_EXPORT void fl_pool_record(void* pool, int64_t* entries, int64_t size);
// The kernel set of a tape's entries whose arguments are an FlExchange. Their kind is 0.
FL_EXPORT const void* fl_exchange_kernels();
FL_EXPORT int64_t fl_scratch_bytes(void* pool);
// Copies row-major weights into strips. Source row n lands on output first + n / 16 * 16 * spacing + n % 16.
FL_EXPORT void fl_pack(void* pool, const FlMatrix* matrix, const uint8_t* source, int64_t source_stride, int64_t rows,
                       int64_t columns, int64_t first, int64_t spacing);
// The same for blocks. In a panel, 32 inputs take one row of 64 words for each bit of a code: see ops/blocks.h.
FL_EXPORT void fl_pack_blocks(void* pool, const FlMatrix* matrix, const uint8_t* source, int64_t source_stride, int64_t rows,
                              int64_t columns, int64_t first, int64_t spacing);
// Whether a kernel set multiplies BF16 weights as 16-bit integers. If so, a packed matrix that is given is made into those.
FL_EXPORT int64_t fl_shorten(void* pool, const void* kernels, const FlMatrix* matrix);
// The machine's limits, for benchmarks. Both return how much they did: bytes read, and operations on floats or bytes.
FL_EXPORT double fl_stream(void* pool, const void* kernels, const uint8_t* memory, int64_t bytes, int64_t prefetch_lead);
FL_EXPORT double fl_spin(void* pool, const void* kernels, int64_t rounds, int64_t in_bytes);
// Runs the ops in order, adding each one's time to `seconds` unless that is null. Returns 0, or 1 if out of memory,
// or 2 if another rank is gone.
FL_EXPORT int64_t fl_play(void* pool, const FlOp* ops, int64_t count, const FlBatch* batch, double* seconds);
