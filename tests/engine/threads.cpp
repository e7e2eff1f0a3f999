// For ThreadSanitizer above all: the pool's hand-overs, and sessions and schedulers that share one
// engine from several threads.
#include <chrono>
#include <future>
#include <numeric>
#include <thread>

#include "cpu/thread_pool.h"
#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kPoolThreads = 4;
constexpr int kRequests = 6;

// Each loop reads what other threads wrote in the one before, with nothing but the pool between.
void check_pool() {
  cpu::ThreadPool pool(kPoolThreads);
  std::vector<int> values(97), next(values.size()), served(kPoolThreads);
  constexpr int kLoops = 600;
  for (int loop = 0; loop < kLoops; ++loop) {
    // Workers then have to be woken.
    if (loop % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    const bool slow = loop % 25 == 0;  // lets them arrive, and steal, even on one core
    pool.for_each(static_cast<int>(values.size()), [&](int index, int thread) {
      next[index] = values[values.size() - 1 - index] + 1;
      ++served[thread];
      if (slow && thread == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
    });
    values.swap(next);
    if (!slow) continue;
    try {
      pool.for_each(2 * kPoolThreads, [](int index, int) { fail(Fault::Device, "index ", index); });
      expect(false, "the pool swallowed an exception");
    } catch (const Error& error) {
      expect(std::string_view(error.what()).starts_with("index "), "a foreign ", error.what());
    }
  }
  expect(values == std::vector(values.size(), kLoops), "an index was skipped or run twice");
  const int shared = std::reduce(served.begin() + 1, served.end());
  expect(shared > 0, "the workers took no part");
  passed("the pool's workers ran ", shared, " of ", shared + served.front(), " indices");
}

std::vector<int32_t> prompt_of(int request) { return random_tokens(3 + request * 14, request); }

GenerationOptions options_of(int request) {
  return {.max_tokens = 12,
          .sampling = {.temperature = 6,
                       .seed = static_cast<uint64_t>(request),
                       .frequency_penalty = request % 2 == 0 ? 0.0F : 0.5F}};
}

using Replies = std::vector<std::vector<int32_t>>;

// Sessions are made, reused, reset and freed while the other threads' passes run.
Replies in_sessions(const std::shared_ptr<Engine>& engine, const SessionOptions& options) {
  Replies replies;
  std::shared_ptr<Session> session;
  for (int request = 0; request < kRequests; ++request) {
    if (request % 3 == 0) session = std::make_shared<Session>(engine, options);
    if (request % 3 == 2) session->reset();
    Generation generation(session, prompt_of(request), options_of(request));
    while (generation.finish() == Finish::Running) run_alone(generation, 0);
    replies.push_back(generation.take_tokens());
    session->rewind(1);
    session->forward(std::array{1, 2}, true);
    if (options.source != DraftSource::None) session->propose(3);
  }
  return replies;
}

// The budget is small enough that requests wait, and lose their pages.
Replies in_batch(const std::shared_ptr<Engine>& engine, bool padded) {
  Scheduler scheduler(engine, {.concurrency = 4, .cache_tokens = 256, .padded = padded},
                      {.source = DraftSource::Model});
  std::vector<std::shared_ptr<Generation>> generations;
  for (int request = 0; request < kRequests; ++request) {
    generations.push_back(scheduler.submit(prompt_of(request), options_of(request)));
    const auto cancelled = scheduler.submit(prompt_of(0), options_of(0));
    scheduler.advance(0);
    cancelled->stop(0);
  }
  do scheduler.advance(1);
  while (scheduler.running() > 0);
  Replies replies(kRequests);
  std::ranges::transform(generations, replies.begin(), &Generation::take_tokens);
  return replies;
}

void check_engine(DeviceOptions device, Family family, Head head) {
  device.threads = 3;
  const Models models(device, head, {}, family);
  const std::shared_ptr<Engine>& engine = models.engine;
  const Replies expected = in_sessions(engine, {});
  const DraftFunction echo = [](const auto& tokens) { return std::vector(2, tokens.back()); };

  std::vector<std::future<Replies>> threads;
  for (const SessionOptions& options :
       {SessionOptions{.source = DraftSource::Model},
        SessionOptions{.source = DraftSource::Model, .draft_tokens = 3, .commit = Commit::Replay},
        SessionOptions{.source = DraftSource::Function, .function = echo}}) {
    threads.push_back(std::async(std::launch::async, in_sessions, engine, options));
  }
  for (const bool padded : {true, true, false}) {
    threads.push_back(std::async(std::launch::async, in_batch, engine, padded));
  }
  for (size_t i = 0; i < threads.size(); ++i) {
    expect(threads[i].get() == expected, "thread ", i, " got replies other than the plain ones");
  }
  passed(threads.size(), " threads on one engine got the plain replies");
}

}  // namespace

void check(const DeviceOptions& device) {
  check_pool();
  check_engine(device, Family::Qwen3, Head::RnnMarkov);
  check_engine(device, Family::Gemma4, Head::None);
}

}  // namespace draftline::smoke
