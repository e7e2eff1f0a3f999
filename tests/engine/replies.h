// What the engine's tests share: running requests to their end, and a small grammar.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>

#include "smoke.h"

namespace draftline::smoke {

using Tokens = std::vector<int32_t>;
using Scores = std::vector<std::vector<Logprob>>;

inline void drain(Scheduler& scheduler) {
  do scheduler.advance(1);
  while (scheduler.running() > 0);
}

inline std::shared_ptr<Generation> generate(const std::shared_ptr<Session>& session,
                                            const Tokens& prompt,
                                            const GenerationOptions& options) {
  auto generation = std::make_shared<Generation>(session, prompt, options);
  while (generation->finish() == Finish::Running) run_alone(*generation, 1);
  return generation;
}

inline std::shared_ptr<Generation> generate(const std::shared_ptr<Engine>& engine,
                                            const SessionOptions& drafting, const Tokens& prompt,
                                            const GenerationOptions& options) {
  return generate(std::make_shared<Session>(engine, drafting), prompt, options);
}

inline bool same_bits(const Scores& a, const Scores& b) {
  const auto same = [](const Logprob& x, const Logprob& y) {
    return x.token == y.token && bits_of(x.logprob) == bits_of(y.logprob);
  };
  return std::ranges::equal(
      a, b, [&](const auto& x, const auto& y) { return std::ranges::equal(x, y, same); });
}

inline void expect_fault(Fault fault, const char* what, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    expect(error.fault() == fault, what, ": ", error.what());
    return passed(what, ": ", error.what());
  }
  expect(false, what, " was not refused");
}

// Allows half of the tokens, chosen by the reply's length and last token, so that a stale or
// misplaced mask shows. Of every 12 tokens, the last 4 are forced.
class ToyGrammar final : public Constraint {
 public:
  size_t dead_end = std::numeric_limits<size_t>::max();  // a length after which nothing is allowed
  std::function<void()> on_call;

  static bool allows(std::span<const int32_t> reply, int32_t token) {
    return is_forced(reply) ? token == forced_after(reply)
                            : mix_counter(hash(reply), token) % 2 == 0;
  }

  Tokens commit(std::span<const int32_t> tokens) override {
    if (on_call) on_call();
    reply_.insert(reply_.end(), tokens.begin(), tokens.end());
    Tokens text = reply_;
    while (is_forced(text) && text.size() < dead_end) text.push_back(forced_after(text));
    return {text.begin() + std::ssize(reply_), text.end()};
  }

  void fill_masks(std::span<const int32_t> drafts, std::span<uint32_t> masks) override {
    if (on_call) on_call();
    std::ranges::fill(masks, 0);
    Tokens text = reply_;
    for (size_t row = 0; row <= drafts.size() && text.size() < dead_end; ++row) {
      for (int32_t token = 0; token < kVocabulary; ++token) {
        masks[row * mask_words(kVocabulary) + token / 32] |= (allows(text, token) ? 1U : 0U)
                                                             << token % 32;
      }
      // The rows after an illegal draft stay empty, which must fail nothing.
      if (row == drafts.size() || !allows(text, drafts[row])) break;
      text.push_back(drafts[row]);
    }
  }

 private:
  static bool is_forced(std::span<const int32_t> reply) { return reply.size() % 12 >= 8; }
  static int32_t forced_after(std::span<const int32_t> reply) {
    return static_cast<int32_t>(hash(reply) % kVocabulary);
  }
  static uint64_t hash(std::span<const int32_t> reply) {
    return mix_counter(reply.size(), reply.empty() ? 0 : reply.back());
  }

  Tokens reply_;
};

}  // namespace draftline::smoke
