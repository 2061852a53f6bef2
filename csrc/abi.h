// The C interface of the native kernels. src/firstlight/backends/cpu/abi.py mirrors it field by field.
#pragma once
#include <stdint.h>

#define FL_ABI_VERSION 1
#define FL_EXPORT extern "C" __attribute__((visibility("default")))

// Weights and cached keys lie in strips of 16 outputs, [depth / 2][16][2]. The four strips of a panel of weights
// take turns, a cache line each, so that a product reads memory as one stream.
enum { FL_STRIP = 16, FL_PANEL_STRIPS = 4, FL_LINE = 64 };
enum FlFormat { FL_BF16, FL_FP8, FL_INT8, FL_INT4 };
enum FlActivation { FL_NO_ACTIVATION, FL_GATE, FL_GELU, FL_GELU_TANH };
enum FlOpKind { FL_EMBED, FL_NORM, FL_LINEAR, FL_ROPE, FL_ATTENTION, FL_SELECT, FL_SAMPLE, FL_EXPERTS, FL_REORDER, FL_OP_KINDS };

// Rows of activations. The stride leaves room for whole strips, and the padding holds zeros.
struct FlBuffer {
  uint8_t* data;
  int64_t stride;  // in bytes
  int64_t width;
  int64_t is_float;     // float32, or else bfloat16
  int64_t is_selected;  // one row for each selected token, or else for each token
};

struct FlMatrix {
  uint8_t* codes;  // whole panels
  float* scales;   // [panels][groups][64], or null
  float* offsets;  // likewise: what a zero point adds to each weight of its group
  int64_t format;
  int64_t strips;
  int64_t depth;  // inputs, rounded up to 8
  int64_t group;  // inputs that share a scale: a multiple of 8
};

// One layer's part of the paged cache. A block holds 16 tokens: for each head, keys then values.
struct FlCache {
  uint8_t* data;
  int64_t block_stride;  // in bytes
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
};

struct FlEmbed {
  FlMatrix table;
  FlBuffer out;
  int64_t first_token, tokens;  // any other token gives zeros
};

struct FlNorm {
  FlBuffer in, out;
  const float* weight;
  const float* bias;  // null for an RMS norm
  double eps;
};

// Room for the int8 copy of an output layer, which the kernels fill. All null for any other layer.
struct FlScreen {
  int8_t* codes;  // [panels][depth / 2][64][2]
  float* facts;   // [panels][3][64]
  int64_t* built_panels;
};

struct FlLinear {
  FlBuffer in, out;
  FlMatrix matrix;
  const float* bias;
  int64_t activation;  // with FL_GATE, strips alternate between gate and up
  int64_t accumulate;  // add to `out`
  FlScreen screen;
};

struct FlRope {
  FlBuffer qkv, rotary, queries;
  FlCache cache;
  const float* query_norm;
  const float* key_norm;
  double eps;
};

struct FlAttention {
  FlBuffer queries, out;
  FlCache cache;
  int64_t window;  // 0 for none
  int64_t causal;
};

struct FlSelect {
  FlBuffer in, out;
};

struct FlSample {
  FlBuffer logits;
};

struct FlExperts {
  FlBuffer in, logits, out;
  const FlMatrix* ups;  // one an expert, gated
  const FlMatrix* downs;
  int64_t chosen, normalize, accumulate;
};

struct FlReorder {
  FlBuffer in, out;
  const float* order;
};

struct FlSampleRow {
  uint64_t key;
  float temperature, top_p, min_p;
  int32_t top_k;
  int32_t logprobs;  // how many alternatives to report, or -1 for no logprobs
  int32_t target;    // a token to score instead of drawing one, or -1
  int32_t mask;      // a row of `masks`, or -1
  int32_t mask_logprobs;
  int32_t first_edit, edits;
};

struct FlLogitEdit {
  int32_t token;
  float bias, repetition, penalty;
};

struct FlBatch {
  int64_t token_count, selected_count, sequence_count;
  const int32_t* tokens;
  const int32_t* selected;
  const int32_t* starts;        // [sequences + 1]: each sequence's rows
  const int32_t* computed;      // [sequences]: tokens already in the cache
  const int32_t* table_starts;  // [sequences + 1]: each sequence's part of `tables`
  const int32_t* tables;
  const FlSampleRow* sample_rows;
  const FlLogitEdit* edits;
  const uint32_t* masks;
  int64_t top_width;
  int32_t* out_tokens;
  float* out_logprobs;
  int32_t* out_ranks;
  int32_t* out_top_tokens;
  float* out_top_logprobs;
};

struct FlOp {
  int64_t kind;
  const void* kernels;  // from fl_kernels
  const void* arguments;
};

FL_EXPORT int64_t fl_abi_version();
// Null if the library was built without that instruction set, or this CPU lacks it.
FL_EXPORT const void* fl_kernels(const char* instruction_set);
// Null if the threads cannot be started.
FL_EXPORT void* fl_pool_create(int64_t threads);
FL_EXPORT void fl_pool_destroy(void* pool);
// Copies row-major weights into strips. Source row n lands on output first + n / 16 * 16 * spacing + n % 16.
FL_EXPORT void fl_pack(void* pool, const FlMatrix* matrix, const uint8_t* source, int64_t source_stride, int64_t rows,
                       int64_t columns, int64_t first, int64_t spacing);
// The machine's limits, for benchmarks. Both return how much they did: bytes read, and floating-point operations.
FL_EXPORT double fl_stream(void* pool, const void* kernels, const uint8_t* memory, int64_t bytes);
FL_EXPORT double fl_spin(void* pool, const void* kernels, int64_t rounds);
// Runs the ops in order, adding each one's time to `seconds` unless that is null. Returns 0, or 1 if out of memory.
FL_EXPORT int64_t fl_play(void* pool, const FlOp* ops, int64_t count, const FlBatch* batch, double* seconds);
