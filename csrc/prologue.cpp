#include "prologue.h"

#include <thread>

#include "pool.h"

constexpr int SPINS_BEFORE_YIELDING = 1024;  // far longer than a piece, so its thread must have lost its core

Prologue::Prologue(int64_t pieces, Piece piece, const void* context) : pieces_(pieces), piece_(piece), context_(context) {}

void Prologue::join() {
  const auto is_done = [&] { return __atomic_load_n(&done_, __ATOMIC_ACQUIRE) == pieces_; };
  if (is_done()) return;
  int64_t own = 0;
  for (int64_t piece; (piece = __atomic_fetch_add(&claimed_, 1, __ATOMIC_RELAXED)) < pieces_; ++own) piece_(context_, piece);
  if (own) __atomic_fetch_add(&done_, own, __ATOMIC_RELEASE);
  for (int64_t spins = 0; !is_done(); ++spins) spins < SPINS_BEFORE_YIELDING ? relax() : std::this_thread::yield();
}
