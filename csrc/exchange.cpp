// Collectives among the ranks of one host, through memory that they all map.
// Each rank writes only its own mailbox: counters, then two slots for its stage and two for the next stage. Values go
// in rounds of a slot each, and the slots take turns, so that a rank can fill one while the other is still being read.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

#include "kernel_set.h"

namespace {

using namespace std::chrono_literals;
using Counter = std::atomic<int64_t>;

constexpr int64_t HEADER_BYTES = 4096;
constexpr int64_t TASK_FLOATS = 16 << 10;

struct Mailbox {
  alignas(128) Counter joined;  // set by backends/cpu/shared_group.py, once the rank holds its lock
  alignas(128) Counter posted;  // rounds written for its stage
  alignas(128) Counter sent;    // rounds written for the next stage
  alignas(128) Counter taken;   // rounds read from the stage before
};

class Exchange {
 public:
  Exchange(Pool& pool, const FlExchange& op, int64_t rows)
      : pool_(pool), op_(op), rows_(rows), first_(op.rank / op.size * op.size), room_((op.mailbox_bytes - HEADER_BYTES) / 4 / sizeof(float)) {}

  // In rank order, so an element's bits do not depend on its place in the batch.
  void sum() const {
    for (int64_t begin = 0; begin < rows_ * op_.x.width; begin += room_) {
      const int64_t round = post(begin);
      for_each_run(op_.out, 0, op_.x.width, begin, [&](float* __restrict out, int64_t at, int64_t count) {
        std::memcpy(out, slot(first_, round) + at, count * sizeof(float));
        for (int64_t rank = first_ + 1; rank < first_ + op_.size; ++rank) {
          const float* part = slot(rank, round) + at;
          for (int64_t index = 0; index < count; ++index) out[index] += part[index];
        }
      });
    }
  }

  void gather() const {
    for (int64_t begin = 0; begin < rows_ * *std::max_element(op_.widths, op_.widths + op_.size); begin += room_) {
      const int64_t round = post(begin);
      for (int64_t peer = 0, column = 0; op_.out.data && peer < op_.size; column += op_.widths[peer++])
        copy_out(slot(first_ + peer, round), column, op_.widths[peer], begin);
    }
  }

  void send() const {
    const int64_t peer = op_.rank + op_.size;
    for (int64_t begin = 0; begin < rows_ * op_.x.width; begin += room_) {
      const int64_t round = mailbox(op_.rank).sent;
      await(peer, mailbox(peer).taken, round - 1);
      copy_in(slot(op_.rank, round) + 2 * room_, begin);
      mailbox(op_.rank).sent = round + 1;
    }
  }

  void receive() const {
    const int64_t peer = op_.rank - op_.size;
    for (int64_t begin = 0; begin < rows_ * op_.out.width; begin += room_) {
      const int64_t round = mailbox(op_.rank).taken;
      await(peer, mailbox(peer).sent, round + 1);
      copy_out(slot(peer, round) + 2 * room_, 0, op_.out.width, begin);
      mailbox(op_.rank).taken = round + 1;
    }
  }

 private:
  uint8_t* start_of(int64_t rank) const { return op_.memory + rank * op_.mailbox_bytes; }
  Mailbox& mailbox(int64_t rank) const { return *reinterpret_cast<Mailbox*>(start_of(rank)); }
  float* slot(int64_t rank, int64_t round) const { return reinterpret_cast<float*>(start_of(rank) + HEADER_BYTES) + round % 2 * room_; }

  // Every rank waits for all of its stage, so by the time a slot's turn comes again, all have finished reading it.
  int64_t post(int64_t begin) const {
    const int64_t round = mailbox(op_.rank).posted;
    copy_in(slot(op_.rank, round), begin);
    mailbox(op_.rank).posted = round + 1;
    for (int64_t peer = first_; peer < first_ + op_.size; ++peer) await(peer, mailbox(peer).posted, round + 1);
    return round;
  }

  // Numbers the elements of `width` columns row by row, and takes a slotful from `begin` on.
  // Calls visit(address in the buffer, place in the slot, count) for each run of them within a row.
  template <class Visit>
  void for_each_run(const FlBuffer& buffer, int64_t column, int64_t width, int64_t begin, const Visit& visit) const {
    const int64_t count = std::clamp<int64_t>(rows_ * width - begin, 0, room_);
    parallel_for(pool_, (count + TASK_FLOATS - 1) / TASK_FLOATS, [&](int64_t task, int) {
      for (int64_t at = task * TASK_FLOATS, end = std::min(count, at + TASK_FLOATS), length; at < end; at += length) {
        const int64_t row = (begin + at) / width, within = (begin + at) % width;
        length = std::min(end - at, width - within);
        visit(reinterpret_cast<float*>(buffer.data + row * buffer.stride) + column + within, at, length);
      }
    });
  }

  void copy_in(float* to, int64_t begin) const {
    for_each_run(op_.x, 0, op_.x.width, begin, [&](float* x, int64_t at, int64_t count) { std::memcpy(to + at, x, count * sizeof(float)); });
  }

  void copy_out(const float* from, int64_t column, int64_t width, int64_t begin) const {
    for_each_run(op_.out, column, width, begin, [&](float* out, int64_t at, int64_t count) { std::memcpy(out, from + at, count * sizeof(float)); });
  }

  // A rank locks its byte of the file, and the system unlocks it when the process ends, however that happens.
  bool is_gone(int64_t peer) const {
    struct flock lock {};
    lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = peer, lock.l_len = 1;
    return mailbox(peer).joined && fcntl(static_cast<int>(op_.file), F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
  }

  // Spins, then offers its core to whoever shares it, then sleeps for a small part of the time that it has waited.
  void await(int64_t peer, const Counter& counter, int64_t least) const {
    if (counter >= least) return;
    for (const auto began = std::chrono::steady_clock::now(); counter < least;) {
      const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - began;
      if (waited < 20us) {
        relax();
      } else if (waited < 2ms) {
        std::this_thread::yield();
      } else {
        if (is_gone(peer) && counter < least) throw RankGone();
        std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 64, 5ms));
      }
    }
  }

  Pool& pool_;
  const FlExchange& op_;
  const int64_t rows_, first_, room_;  // `first_` is the stage's first rank, and `room_` a slot's floats
};

void run_exchange(Pool& pool, const FlExchange& op, const FlBatch& batch) {
  const Exchange exchange(pool, op, (op.x.data ? op.x : op.out).is_selected ? batch.selected_count : batch.token_count);
  if (op.widths) return exchange.gather();
  if (!op.out.data) return exchange.send();
  op.x.data ? exchange.sum() : exchange.receive();
}

constexpr KernelSet EXCHANGE_KERNELS = {{untyped<FlExchange, run_exchange>}, nullptr, nullptr, nullptr, nullptr};

}  // namespace

const void* fl_exchange_kernels() { return &EXCHANGE_KERNELS; }
