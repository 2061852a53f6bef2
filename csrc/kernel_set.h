// What each instruction set's folder provides: one function for each kind of op.
#pragma once
#include "abi.h"
#include "pool.h"

struct KernelSet {
  void (*run[FL_OP_KINDS])(Pool& pool, const void* arguments, const FlBatch& batch);
};

extern const KernelSet AVX512BF16_KERNELS, AVX512_KERNELS, AVX2_KERNELS, PLAIN_KERNELS;
