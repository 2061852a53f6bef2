// The best few of many logits.
#pragma once

struct Candidate {
  float logit;
  int32_t token;

  // Ties go to the lower id.
  bool loses_to(const Candidate& other) const { return logit < other.logit || (logit == other.logit && token > other.token); }
};

// A heap with the weakest candidate on top.
INLINE void sift_down(Candidate* heap, int64_t size, int64_t at) {
  const Candidate moving = heap[at];
  for (int64_t child; (child = 2 * at + 1) < size; at = child) {
    if (child + 1 < size && heap[child + 1].loses_to(heap[child])) ++child;
    if (!heap[child].loses_to(moving)) break;
    heap[at] = heap[child];
  }
  heap[at] = moving;
}
