// What lookup drafts: from a prediction, from past replies, and after forced tokens.
#include <numeric>

#include "replies.h"
#include "speculate/lookup_proposer.h"

namespace draftline::smoke {
namespace {

Corpus corpus_of(std::initializer_list<Tokens> texts) {
  Corpus corpus;
  for (const Tokens& text : texts) corpus.add(text);
  return corpus;
}

void check_offers() {
  Corpus prediction = corpus_of({{2, 3, 50, 51}});
  Corpus past = corpus_of({{1, 2, 3, 60, 61}, {7, 8, 9}});
  const auto drafts = [](bool hints_only, const Tokens& text, DraftQuery query) {
    LookupProposer lookup(hints_only);
    const auto state = lookup.new_state(kContext);
    query.text = text, query.limit = 5;
    Request request{};
    DraftJob job{state.get(), text, &request, lookup.offer(*state, query).drafts};
    lookup.propose_on_host({&job, 1});
    return request.drafts;
  };
  const Tokens text = {2, 3, 4, 1, 2, 3}, forced = {4, 1};
  expect(drafts(false, text, {}) == Tokens{4, 1, 2, 3, 4}, "a copy does not run through itself");
  expect(drafts(false, text, {.prediction = &prediction}) == Tokens{50, 51},
         "a tie is not the prediction's");
  expect(drafts(false, text, {.prediction = &prediction, .past_replies = &past}) == Tokens{60, 61},
         "the longest match does not win, or runs into the next reply");
  expect(drafts(false, text, {.forced = forced}) == Tokens{4, 1, 2, 3, 4},
         "forced tokens are not continued");
  expect(drafts(true, text, {.forced = forced, .past_replies = &past}) == forced,
         "hints_only searches");
  passed("offers");
}

void check_bounds() {
  PastReplies replies;
  const Tokens filler(PastReplies::kScopeTokens / 3, 0), query = {1, 2};
  const auto holds = [&](const std::string& scope) {
    return replies.find(scope) != nullptr && replies.find(scope)->find(query).length > 0;
  };
  replies.add("a", Tokens{1, 2, 3});
  replies.add("b", Tokens{1, 2, 3});
  for (int i = 0; i < 3; ++i) replies.add("a", filler);
  expect(!holds("a") && holds("b"), "a full scope keeps its oldest reply, or evicts another's");
  replies.add("a", Tokens{1, 2, 3});
  expect(holds("a"), "a trimmed scope loses new replies");
  for (int i = 0; i < 12; ++i) replies.add(std::to_string(i), filler);
  expect(replies.find("b") == nullptr && replies.find("11") != nullptr, "the stalest scope stays");
  passed("past replies are bounded");
}

int accepted(const Generation& generation) {
  return std::reduce(generation.stats().accepted.begin(), generation.stats().accepted.end());
}

// Hot sampling makes a text that does not repeat itself. The lengths are fixed, since adaptive ones
// depend on the clock; draft_policy.cpp tests those.
void check_replies(const DeviceOptions& device) {
  const Models models(device);
  const auto& engine = models.engine;
  const Tokens prompt = random_tokens(20, 1);
  const GenerationOptions options{.max_tokens = 200, .sampling = {.temperature = 6}};
  const Tokens reply = generate(engine, {}, prompt, options)->take_tokens();

  GenerationOptions predicted = options;
  predicted.prediction = reply;
  predicted.prediction.erase(predicted.prediction.begin() + 100,
                             predicted.prediction.begin() + 103);
  const auto followed =
      generate(engine, {{}, DraftSource::Ngram, {}, kMaxDrafts}, prompt, predicted);
  expect(followed->take_tokens() == reply && followed->stats().passes <= 11,
         "a prediction with one change took ", followed->stats().passes, " passes");
  expect(generate(engine, {}, prompt, predicted)->stats().passes == 200, "plain decoding drafted");
  // A block drafter's cache follows drafts that are longer than its block.
  const auto adaptive = generate(engine, {{}, DraftSource::Model}, prompt, predicted);
  const auto alone = generate(engine, {{}, DraftSource::Model, {}, 2}, prompt, options);
  expect(adaptive->take_tokens() == reply &&
             adaptive->session().draft_state() == alone->session().draft_state(),
         "lookup beside a block drafter changes the reply or the drafter's cache");

  for (const bool padded : {false, true}) {
    Scheduler mixed(engine, {.concurrency = 3, .padded = padded}, {{}, DraftSource::Model, {}, 7});
    const auto without = mixed.submit(prompt, options), with = mixed.submit(prompt, predicted);
    drain(mixed);
    expect(with->take_tokens() == reply && without->take_tokens() == reply, "a batch differs");
    expect(with->stats().lookup_passes >= 22 && with->stats().passes <= 32 &&
               without->stats().lookup_passes == 0,
           "in a batch, a prediction took ", with->stats().passes, " passes");
  }

  Scheduler scheduler(engine, {1}, {{}, DraftSource::Ngram, {}, 31});
  const auto accepted_in = [&](const char* scope) {
    GenerationOptions scoped = options;
    scoped.scope = scope;
    const auto generation = scheduler.submit(prompt, scoped);
    drain(scheduler);
    expect(generation->take_tokens() == reply, "a past reply changes the reply");
    return accepted(*generation);
  };
  const int first = accepted_in("a");
  expect(first < 20 && accepted_in("a") >= 190, "a past reply is not drafted");
  expect(accepted_in("b") == first, "a past reply is drafted in another scope");
  passed("predictions and past replies");
}

}  // namespace

void check(const DeviceOptions& device) {
  check_offers();
  check_bounds();
  check_replies(device);
}

}  // namespace draftline::smoke
