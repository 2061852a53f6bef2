// AMX tiles for BF16 and bytes: Sapphire Rapids and later Xeons.
#include <immintrin.h>

#include "../kernel_set.h"

#define HAS_TILES

namespace {
#ifdef AMX_STAND_INS
#include "../plain/lanes.h"
#include "../ops/portable_bytes.h"
#include "../ops/float_products.h"
#else
#include "../avx512bf16/lanes.h"
#endif
#include "tiles.h"
#include "../ops/products_only.h"
}  // namespace

const KernelSet AMX_KERNELS = KERNELS;
