// What the engine does when memory is short, when logits are not numbers, and between scopes.
#include <cmath>

#include "engine/fit.h"
#include "graph_backend.h"
#include "platform/limits.h"
#include "replies.h"

namespace draftline::smoke {
namespace {

// A 128 GiB machine whose page cache has grown to fill it, as after downloading a model.
void check_unified_memory() {
  constexpr size_t kGiB = size_t{1} << 30;
  expect(host::free_unified_memory(2 * kGiB, 120 * kGiB, 110 * kGiB) == 110 * kGiB,
         "the page cache counts as used");
  expect(host::free_unified_memory(2 * kGiB, 120 * kGiB, 140 * kGiB) == 120 * kGiB,
         "swap counts as GPU memory");
  passed("unified memory");
}

void check_memory() {
  const auto backend = std::make_shared<GraphBackend>();
  const auto file = target_file(random_target());
  backend->memory_left = graph_reserve(*backend);
  expect_fault(Fault::Device, "a model that leaves no room for graphs",
               [&] { load_engine(backend, *file); });

  backend->memory_left = size_t{1} << 40;
  const auto engine =
      load_engine(backend, *file, {.file = file.get(), .token_map = swapped_tokens()});
  const auto budget = [&](const SessionOptions& options) {
    return static_cast<int>(Scheduler(engine, {4}, options).budget().tokens);
  };
  const int64_t roomy = Scheduler(engine, {4}, {}).budget().bytes;
  expect(roomy > int64_t{1} << 37 && roomy < int64_t{1} << 40, "of a terabyte it takes ", roomy);

  // Room for 4,096 tokens beside the reserve, once a tenth of the rest is set aside.
  const size_t needed =
      engine->shape().target_bytes(4096 + 32, 0) + engine->shape().bytes_per_token() * 16;
  backend->memory_left = graph_reserve(*backend) + needed / 9 * 10;
  const int alone = budget({}), drafted = budget({.source = DraftSource::Model});
  expect(alone > 2048 && alone <= 4160, "with little memory the budget is ", alone);
  expect(std::abs(2 * drafted - alone) <= 2 * kPageSize, "with a draft model as large it is ",
         drafted);

  backend->memory_left = graph_reserve(*backend);
  expect(budget({}) == kPageSize, "with no memory the budget is ", budget({}));
  expect_fault(Fault::Device, "a session's context", [&] { Session(engine, {kContext}); });
  expect_fault(Fault::Device, "a batch's context", [&] { budget({kContext}); });
}

struct Reply {
  Tokens tokens;
  Finish finish;
  bool operator==(const Reply&) const = default;
};

Reply reply(const std::shared_ptr<Engine>& engine, const SessionOptions& options,
            const Tokens& prompt, const GenerationOptions& generating) {
  const auto generation = generate(engine, options, prompt, generating);
  return {generation->take_tokens(), generation->finish()};
}

// One token's embedding is NaN, so every row from that token on is.
void check_not_finite(const DeviceOptions& device) {
  const GenerationOptions options{
      .max_tokens = 12, .sampling = {.temperature = 6}, .alternatives = 1};
  GenerationOptions reseeded = options;
  reseeded.sampling.seed = 1;
  const Tokens prompt = {1, 2, 3}, other = {4, 5};
  Weights weights = random_target();
  const auto sound_file = target_file(weights);
  const auto sound = load_engine(device, *sound_file);
  const Reply whole = reply(sound, {}, prompt, options), others = reply(sound, {}, other, reseeded);
  const int32_t poison = whole.tokens[5];
  std::fill_n(&weights["token_embd"].values[size_t{kWidth} * poison], kWidth, NAN);
  const auto broken_file = target_file(weights);
  const auto broken = load_engine(device, *broken_file);

  const Reply cut{{whole.tokens.begin(), whole.tokens.begin() + 6}, Finish::NotFinite};
  expect(reply(broken, {}, prompt, options) == cut, "plain decoding does not end at the NaN");
  const DraftFunction right = [&](const Tokens& text) {
    return Tokens(whole.tokens.begin() + std::ssize(text) - std::ssize(prompt), whole.tokens.end());
  };
  const DraftFunction poisoned = [&](const Tokens&) { return Tokens(3, poison); };
  for (const Commit commit : {Commit::Direct, Commit::Replay}) {
    expect(reply(broken, {{}, DraftSource::Function, right, 3, commit}, prompt, options) == cut,
           "an accepted draft's NaN does not end the reply where plain decoding does");
    expect(
        reply(broken, {{}, DraftSource::Function, poisoned, 3, commit}, other, reseeded) == others,
        "a rejected draft's NaN changes the reply");
  }
  GenerationOptions ending = options;
  ending.end_tokens = {poison};
  expect(reply(broken, {{}, DraftSource::Function, right, 3}, prompt, ending) ==
             Reply{cut.tokens, Finish::Stop},
         "a NaN after the end token fails the reply");
  const auto drafted =
      load_engine(device, *sound_file, {.file = broken_file.get(), .token_map = swapped_tokens()});
  expect(reply(drafted, {{}, DraftSource::Model, {}, 3}, prompt, options) == whole,
         "a draft model's NaN changes the reply");

  Scheduler scheduler(broken, {2}, {});
  const auto failing = scheduler.submit(prompt, options),
             beside = scheduler.submit(other, reseeded);
  const auto after = scheduler.submit(other, reseeded);
  drain(scheduler);
  expect(Reply{failing->take_tokens(), failing->finish()} == cut,
         "a batch does not end at the NaN");
  expect(beside->take_tokens() == others.tokens && after->take_tokens() == others.tokens,
         "one request's NaN reaches another");

  Session session(broken, {});
  std::vector<float> logits(size_t{2} * kVocabulary);
  session.eval(other, logits);
  expect_fault(Fault::Numeric, "eval", [&] { session.eval(Tokens{1, poison}, logits); });
  expect(session.tokens() == other, "a failed eval keeps its tokens");
  session.eval(other, logits);
}

void check_scopes(const DeviceOptions& device) {
  const auto engine = load_engine(device, *target_file(random_target()));
  for (const int concurrency : {1, 4}) {
    Scheduler scheduler(engine, {concurrency}, {});
    const auto reused = [&](const char* scope) {
      const auto generation =
          scheduler.submit(random_tokens(100, 1), {.max_tokens = 1, .scope = scope});
      drain(scheduler);
      return generation->stats().reused_tokens;
    };
    expect(reused("a") == 0 && reused("a") == 99, "a prefix is not reused within its scope");
    expect(reused("b") == 0 && reused("") == 0, "a prefix is reused in another scope");
  }
  passed("prefixes stay within their scopes");
}

}  // namespace

void check(const DeviceOptions& device) {
  check_unified_memory();
  check_memory();
  check_scopes(device);
  check_not_finite(device);
}

}  // namespace draftline::smoke
