#include "cpu/thread_pool.h"

#include <chrono>
#include <new>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/portable.h"
#include "platform/system.h"

namespace draftline::cpu {
namespace {

// Long enough to bridge the gap between two forward passes.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr int kSpinsPerYield = 256;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) : process_(process_id()), queues_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail(Fault::Device, "cannot start ", threads, " threads: ", error.what());
  }
}

ThreadPool::~ThreadPool() {
  if (process_id() == process_) {
    stop();
    return;
  }
  // A forked child has no workers to join, and destroying their handles unjoined would abort.
  for (std::thread& worker : workers_) new (&worker) std::thread();
}

void ThreadPool::stop() {
  stopping_ = true;
  wake();
  for (std::thread& worker : workers_) worker.join();
}

// Yielding between spins hands the core to the thread being waited for, if the two share one.
template <typename Ready>
void ThreadPool::await(const Ready& ready) {
  if (ready()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (ready()) return;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);

  ++sleepers_;
  for (int seen = alarms_; !ready(); seen = alarms_) alarms_.wait(seen);
  --sleepers_;
}

void ThreadPool::wake() {
  if (sleepers_ == 0) return;
  ++alarms_;
  alarms_.notify_all();
}

void ThreadPool::run(int count, const void* closure, Call call) {
  if (count <= 1 || size() == 1) {
    for (int index = 0; index < count; ++index) call(closure, index, 0);
    return;
  }
  const auto boundary = [&](int64_t thread) {
    return static_cast<int32_t>((thread * count + size() - 1) / size());
  };
  // A thread reads these only once it has taken an index, and then the loop cannot end without it.
  closure_ = closure;
  call_ = call;
  for (int thread = 0; thread < size(); ++thread) {
    queues_[thread].range.store({boundary(thread), boundary(thread + 1)},
                                std::memory_order_release);
  }
  issued_ += count;
  ++loops_;
  wake();
  work(0);
  await([&] {
    uint64_t finished = 0;
    for (const WorkQueue& queue : queues_) finished += queue.finished;
    return finished == issued_;
  });
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::serve(int thread) {
  for (uint64_t served = 0;; work(thread)) {
    await([&] { return loops_ != served || stopping_; });
    if (stopping_) return;
    served = loops_;
  }
}

void ThreadPool::work(int thread) {
  std::atomic<Range>& own = queues_[thread].range;
  while (true) {
    int count = 0;
    for (Range range = own; range.begin < range.end;) {
      if (!own.compare_exchange_weak(range, {range.begin + 1, range.end})) continue;
      execute({range.begin, range.begin + 1}, thread);
      ++range.begin, ++count;
    }
    report(count, thread);
    const Range stolen = steal(thread);
    if (stolen.begin == stolen.end) return;
    execute(stolen, thread);
    report(stolen.end - stolen.begin, thread);
  }
}

void ThreadPool::execute(Range range, int thread) {
  try {
    for (int index = range.begin; index < range.end; ++index) call_(closure_, index, thread);
  } catch (...) {
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::report(int count, int thread) {
  if (count == 0) return;
  queues_[thread].finished += count;
  wake();
}

// Takes the far end of another thread's range, which leaves both threads a consecutive run. It is
// only a quarter, since nobody can take it back.
ThreadPool::Range ThreadPool::steal(int thread) {
  for (int distance = 1; distance < size(); ++distance) {
    std::atomic<Range>& other = queues_[(thread + distance) % size()].range;
    for (Range range = other; range.begin < range.end;) {
      const int32_t cut = range.end - ceil_div(range.end - range.begin, 4);
      if (other.compare_exchange_weak(range, {range.begin, cut})) return {cut, range.end};
    }
  }
  return {};
}

}  // namespace draftline::cpu
