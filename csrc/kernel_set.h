// What each instruction set's folder provides: one function for each kind of op.
#pragma once
#include <initializer_list>
#include <type_traits>

#include "abi.h"
#include "pool.h"
#include "prologue.h"

struct KernelSet {
  void (*run[FL_OP_KINDS])(Pool& pool, const void* arguments, const FlBatch& batch);
  double (*stream)(Pool& pool, const uint8_t* memory, int64_t bytes, int64_t lead);
  double (*spin)(Pool& pool, int64_t rounds);
  double (*spin_bytes)(Pool& pool, int64_t rounds);
  void (*shorten)(Pool& pool, const FlMatrix& matrix);  // null unless the set multiplies BF16 weights as integers
};

template <class Arguments, void (*OP)(Pool&, const Arguments&, const FlBatch&)>
static void untyped(Pool& pool, const void* arguments, const FlBatch& batch) {
  OP(pool, *static_cast<const Arguments*>(arguments), batch);
}

extern const bool IS_ZEN_4;

struct RankGone {};  // thrown by an exchange

extern const KernelSet AVX512BF16_KERNELS, AVX512_KERNELS, AVX2_KERNELS, NEON_KERNELS, PLAIN_KERNELS;
extern const KernelSet AMX_KERNELS, AVX512VNNI_KERNELS, AVXVNNI_KERNELS, I8MM_KERNELS, DOT_KERNELS;  // only for products
