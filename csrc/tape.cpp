// The tape player, and the choice of instruction set.
#include <chrono>
#include <cstring>
#include <exception>
#include <new>

#if defined(__x86_64__)
#include <cpuid.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernel_set.h"

int64_t fl_abi_version() { return FL_ABI_VERSION; }

static bool is_zen_4() {
#if defined(__x86_64__)
  unsigned facts[4] = {};
  __get_cpuid(1, &facts[0], &facts[1], &facts[2], &facts[3]);
  __builtin_cpu_init();
  const unsigned family = (facts[0] >> 8 & 15) + (facts[0] >> 20 & 255);
  return __builtin_cpu_is("amd") && family == 0x19 && __builtin_cpu_supports("avx512f");  // Zen 3 shares the family
#else
  return false;
#endif
}

const bool IS_ZEN_4 = is_zen_4();

#if defined(HAS_AMX) && !defined(AMX_STAND_INS)
// Linux lets a process use the tiles only once it has asked.
static bool may_use_tiles() {
#ifdef __linux__
  constexpr long ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  constexpr unsigned BF16_TILES_INT8 = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned facts[4] = {};
  __get_cpuid_count(7, 0, &facts[0], &facts[1], &facts[2], &facts[3]);
  return (facts[3] & BF16_TILES_INT8) == BF16_TILES_INT8 && syscall(ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
  return false;
#endif
}
#endif

const void* fl_kernels(const char* instruction_set) {
  const auto asked = [&](const char* name) { return std::strcmp(instruction_set, name) == 0; };
#if defined(__x86_64__)
  // These built-ins also check that the operating system saves the wide registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  unsigned later[4] = {};
  __get_cpuid_count(7, 1, &later[0], &later[1], &later[2], &later[3]);
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
#if defined(AMX_STAND_INS)
  if (asked("amx")) return &AMX_KERNELS;
#elif defined(HAS_AMX)
  if (asked("amx") && bf16 && may_use_tiles()) return &AMX_KERNELS;
#endif
  if (asked("avx512bf16") && bf16) return &AVX512BF16_KERNELS;
  if (asked("avx512vnni") && vnni) return &AVX512VNNI_KERNELS;
  if (asked("avx512") && avx512) return &AVX512_KERNELS;
#ifdef HAS_AVXVNNI
  if (asked("avxvnni") && avx2 && later[0] >> 4 & 1) return &AVXVNNI_KERNELS;
#endif
  if (asked("avx2") && avx2) return &AVX2_KERNELS;
#elif defined(__aarch64__)
#ifdef __linux__
  const bool dot = getauxval(AT_HWCAP) >> 20 & 1;
  if (asked("dot") && dot) return &DOT_KERNELS;
#ifdef HAS_I8MM
  if (asked("i8mm") && dot && getauxval(AT_HWCAP2) >> 13 & 1) return &I8MM_KERNELS;
#endif
#endif
  if (asked("neon")) return &NEON_KERNELS;
#endif
  return asked("plain") ? &PLAIN_KERNELS : nullptr;
}

void* fl_pool_create(int64_t threads) {
  try {
    return new Pool(static_cast<int>(threads));
  } catch (const std::exception&) {
    return nullptr;
  }
}

void fl_pool_destroy(void* pool) { delete static_cast<Pool*>(pool); }

void fl_pool_gate(void* pool, int64_t gate) { static_cast<Pool*>(pool)->set_gate(static_cast<Pool::Gate>(gate)); }

void fl_pool_pin(void* pool, const int32_t* cpus) { static_cast<Pool*>(pool)->pin(cpus); }

void fl_pool_record(void* pool, int64_t* entries, int64_t size) { static_cast<Pool*>(pool)->record(entries, size); }

int64_t fl_scratch_bytes(void* pool) { return static_cast<int64_t>(static_cast<Pool*>(pool)->scratch_bytes()); }

double fl_stream(void* pool, const void* kernels, const uint8_t* memory, int64_t bytes, int64_t prefetch_lead) {
  return static_cast<const KernelSet*>(kernels)->stream(*static_cast<Pool*>(pool), memory, bytes, prefetch_lead);
}

double fl_spin(void* pool, const void* kernels, int64_t rounds, int64_t in_bytes) {
  const KernelSet& set = *static_cast<const KernelSet*>(kernels);
  return (in_bytes ? set.spin_bytes : set.spin)(*static_cast<Pool*>(pool), rounds);
}

int64_t fl_shorten(void* pool, const void* kernels, const FlMatrix* matrix) {
  const FlushDenormals flush;
  const auto shorten = static_cast<const KernelSet*>(kernels)->shorten;
  if (shorten && matrix) shorten(*static_cast<Pool*>(pool), *matrix);
  return shorten != nullptr;
}

int64_t fl_play(void* pool, const FlOp* ops, int64_t count, const FlBatch* batch, double* seconds) {
  using Clock = std::chrono::steady_clock;
  const FlushDenormals flush;
  const Pinned pinned(static_cast<Pool*>(pool)->caller_cpu());
  try {
    for (int64_t index = 0; index < count && !static_cast<Pool*>(pool)->skips(); ++index) {
      const FlOp& op = ops[index];
      static_cast<Pool*>(pool)->note(0);
      const auto began = seconds ? Clock::now() : Clock::time_point();
      static_cast<const KernelSet*>(op.kernels)->run[op.kind](*static_cast<Pool*>(pool), op.arguments, *batch);
      if (seconds) seconds[index] += std::chrono::duration<double>(Clock::now() - began).count();
    }
  } catch (const std::bad_alloc&) {
    return 1;
  } catch (const RankGone&) {
    return 2;
  }
  return 0;
}
