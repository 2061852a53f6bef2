// The one thread pool. The caller works too, and a job ends when its tasks do, whichever threads ran them,
// so a thread that is asleep or descheduled holds nobody up unless it is inside a task.
#pragma once
#include <stddef.h>
#include <stdint.h>

// Only declarations here: an inline body would be compiled once for each instruction set, and the linker
// could hand the AVX-512 copy to a CPU that lacks it.
class Pool {
 public:
  using Task = void (*)(const void* context, int64_t task, int thread);

  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  // Each task passes the gate first, so another thread can pause a long job or cut it short.
  enum class Gate { OPEN, CLOSED, SKIP };
  void set_gate(Gate gate);
  bool skips() const;

  int threads() const;
  // Thread t starts on the t-th equal share of the tasks, in order, then steals from the ends of the others.
  void run(int64_t tasks, Task task, const void* context);

  // Keeps thread t on cpus[t]. The caller, thread 0, is kept there only while a Pinned lives.
  void pin(const int32_t* cpus);
  int caller_cpu() const;  // or -1

  // From now on `note` appends to entries[1..], counting in entries[0]. Every job notes its number of tasks.
  void record(int64_t* entries, int64_t size);
  void note(int64_t value);

  // Scratch memory is 64-byte aligned, and its content lasts until the next reserve. Not for use inside a task.
  void reserve_private(size_t bytes);
  uint8_t* reserve_shared(size_t bytes);
  uint8_t* private_scratch(int thread) const;
  size_t scratch_bytes() const;

 private:
  struct State;
  State* state_;
};

// Keeps this thread on one CPU while it lives, unless that is -1.
class Pinned {
 public:
  explicit Pinned(int cpu);
  ~Pinned();

 private:
  uint64_t saved_[16];  // a cpu_set_t
  bool moved_ = false;
};

void relax();  // one turn of a spinning wait

// Flushes denormals on this thread while it lives. Every thread must round alike for results to repeat.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  uint64_t saved_;
};

template <class Body>
static inline void parallel_for(Pool& pool, int64_t tasks, const Body& body) {
  pool.run(
      tasks, [](const void* context, int64_t task, int thread) { (*static_cast<const Body*>(context))(task, thread); },
      &body);
}
