// Work that a job's tasks all need first, and that is too short to be worth a job of its own.
// The threads share its pieces as they arrive, so the first starts at once while the others are still waking.
#pragma once
#include <stdint.h>

// Only declarations here, as in pool.h.
class Prologue {
 public:
  using Piece = void (*)(const void* context, int64_t piece);

  Prologue(int64_t pieces, Piece piece, const void* context);

  // Returns once every piece is done. It waits only for threads that are inside a piece.
  void join();

 private:
  alignas(64) int64_t claimed_ = 0;
  alignas(64) int64_t done_ = 0;
  const int64_t pieces_;
  const Piece piece_;
  const void* const context_;
};

template <class Body>
static inline Prologue prologue_of(int64_t pieces, const Body& body) {
  return {pieces, [](const void* context, int64_t piece) { (*static_cast<const Body*>(context))(piece); }, &body};
}
