#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace draftline::cpu {

// A work-stealing parallel for, on the calling thread and any workers that wake in time. The caller
// never waits for a worker that has not started, so cores that are busy elsewhere cost throughput
// but cause no stall.
//
// A small model has a loop every few microseconds, so no cache line is written by all the threads.
// A loop ends when their counts of finished indices add up, wherever the threads are by then.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(queues_.size()); }

  // Calls body(index, thread) for each index below `count`, with thread < size(). A thread mostly
  // sees consecutive indices, so it can prefetch for the next. Rethrows the first exception.
  template <typename Body>
  void for_each(int count, const Body& body) {
    run(count, &body, [](const void* closure, int index, int thread) {
      (*static_cast<const Body*>(closure))(index, thread);
    });
  }

  // for_each for an index that costs about `values` nanoseconds. The loop stays on the calling
  // thread unless it is worth waking the others.
  template <typename Body>
  void for_each_light(int count, int values, const Body& body) {
    if (int64_t{count} * values >= kWorthSharing) return for_each(count, body);
    for (int index = 0; index < count; ++index) body(index, 0);
  }

 private:
  using Call = void (*)(const void* closure, int index, int thread);
  static constexpr int kWorthSharing = 8192;

  struct alignas(8) Range {
    int32_t begin, end;
  };
  struct alignas(128) WorkQueue {
    std::atomic<Range> range;
    alignas(128) std::atomic<uint64_t> finished;  // by its thread, in all loops so far
  };

  void run(int count, const void* closure, Call call);
  void serve(int thread);
  void work(int thread);
  Range steal(int thread);
  void execute(Range range, int thread);
  void report(int count, int thread);
  void stop();
  template <typename Ready>
  void await(const Ready& ready);
  void wake();

  int process_;
  std::vector<WorkQueue> queues_;
  std::vector<std::thread> workers_;

  alignas(128) uint64_t issued_ = 0;  // the indices of all loops so far

  alignas(128) std::atomic<uint64_t> loops_ = 0;  // idle workers wait for this to change
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_ = false;

  alignas(128) std::atomic<int> sleepers_ = 0;
  std::atomic<int> alarms_ = 0;  // sleepers wait for this to change
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace draftline::cpu
