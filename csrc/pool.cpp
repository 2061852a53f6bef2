#include "pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace {

// Long enough to bridge the gap between two ops, short enough to leave the core to the HTTP server.
constexpr auto SPIN_TIME = std::chrono::microseconds(200);

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A condition that is awaited by spinning first and sleeping after.
class Signal {
 public:
  template <class Ready>
  void await(const Ready& ready) {
    const auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
    do {
      for (int spin = 0; spin < 64; ++spin) {
        if (ready()) return;
        relax();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard<std::mutex> lock(mutex_); }
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// The unclaimed tasks of one thread, [next, end), in one word so that a claim is a single exchange.
struct alignas(64) Share {
  std::atomic<uint64_t> range{0};

  int64_t claim(bool from_end) {
    uint64_t seen = range.load(std::memory_order_relaxed);
    for (;;) {
      const uint64_t next = seen & 0xffffffff, end = seen >> 32;
      if (next >= end) return -1;
      if (range.compare_exchange_weak(seen, from_end ? seen - (1ull << 32) : seen + 1, std::memory_order_acquire))
        return static_cast<int64_t>(from_end ? end - 1 : next);
    }
  }
};

class Scratch {
 public:
  uint8_t* data() const { return memory_.get(); }
  size_t size() const { return size_; }

  void reserve(size_t bytes) {
    if (bytes <= size_) return;
    void* grown = nullptr;
    if (posix_memalign(&grown, 64, bytes) != 0) throw std::bad_alloc();
    memory_.reset(static_cast<uint8_t*>(grown));
    size_ = bytes;
  }

 private:
  struct Free {
    void operator()(uint8_t* memory) const { std::free(memory); }
  };
  std::unique_ptr<uint8_t, Free> memory_;
  size_t size_ = 0;
};

}  // namespace

struct Pool::State {
  explicit State(int threads) : count(threads), shares(threads), scratch(threads) {}

  ~State() {
    stopping = true;
    ++jobs;
    started.notify();
    for (auto& worker : workers) worker.join();
  }

  bool passes_gate() {
    if (gate == Gate::CLOSED) gate_moved.await([&] { return gate != Gate::CLOSED; });
    return gate != Gate::SKIP;
  }

  // `task` and `context` are read only after a claim: the job cannot end, so they cannot change, until it is counted.
  void work(int thread) {
    int64_t done = 0;
    for (int offset = 0; offset < count; ++offset) {
      Share& share = shares[(thread + offset) % count];
      for (int64_t index; (index = share.claim(offset != 0)) >= 0; ++done)
        if (passes_gate()) task(context, index, thread);
    }
    if (done != 0 && (unfinished -= done) == 0) finished.notify();
  }

  void serve(int thread) {
    const FlushDenormals flush;
    for (uint64_t seen = 0; !stopping;) {
      started.await([&] { return jobs != seen || stopping; });
      seen = jobs;
      work(thread);
    }
  }

  const int count;
  std::vector<Share> shares;
  std::vector<Scratch> scratch;
  Scratch shared;
  std::vector<std::thread> workers;
  alignas(64) std::atomic<uint64_t> jobs{0};
  std::atomic<bool> stopping{false};
  Task task = nullptr;
  const void* context = nullptr;
  alignas(64) std::atomic<int64_t> unfinished{0};
  alignas(64) Signal started;
  Signal finished;
  alignas(64) std::atomic<Gate> gate{Gate::OPEN};
  Signal gate_moved;
};

Pool::Pool(int threads) {
  auto state = std::make_unique<State>(threads);
  for (int thread = 1; thread < threads; ++thread) state->workers.emplace_back(&State::serve, state.get(), thread);
  state_ = state.release();
}

Pool::~Pool() { delete state_; }

void Pool::set_gate(Gate gate) {
  state_->gate = gate;
  state_->gate_moved.notify();
}

bool Pool::skips() const { return state_->gate == Gate::SKIP; }

int Pool::threads() const { return state_->count; }

void Pool::run(int64_t tasks, Task task, const void* context) {
  State& state = *state_;
  if (tasks <= 1 || state.count == 1) {
    for (int64_t index = 0; index < tasks && state.passes_gate(); ++index) task(context, index, 0);
    return;
  }
  state.task = task;
  state.context = context;
  state.unfinished.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < state.count; ++thread) {
    const uint64_t begin = tasks * thread / state.count, end = tasks * (thread + 1) / state.count;
    state.shares[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++state.jobs;
  state.started.notify();
  state.work(0);
  if (state.unfinished != 0) state.finished.await([&] { return state.unfinished == 0; });
}

void Pool::reserve_private(size_t bytes) {
  for (auto& scratch : state_->scratch) scratch.reserve(bytes);
}

uint8_t* Pool::reserve_shared(size_t bytes) {
  state_->shared.reserve(bytes);
  return state_->shared.data();
}

uint8_t* Pool::private_scratch(int thread) const { return state_->scratch[thread].data(); }

size_t Pool::scratch_bytes() const { return state_->shared.size() + state_->count * state_->scratch[0].size(); }

#if defined(__x86_64__)
FlushDenormals::FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(0x9fc0); }
FlushDenormals::~FlushDenormals() { _mm_setcsr(static_cast<unsigned>(saved_)); }
#elif defined(__aarch64__)
FlushDenormals::FlushDenormals() {
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
}
FlushDenormals::~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
FlushDenormals::FlushDenormals() : saved_(0) {}
FlushDenormals::~FlushDenormals() { (void)saved_; }
#endif
