#include "speculate/model_proposer.h"

#include <cmath>
#include <utility>

#include "core/stopwatch.h"

namespace draftline {
namespace {

// After a step that accepted every draft, the model lacks the last draft and the target's token.
constexpr int kUsualPending = 2;

void check_table(std::span<const int32_t> table, int size, int least, int limit) {
  const auto within = [&](int32_t id) { return id >= least && id < limit; };
  if (std::ssize(table) != size || !std::ranges::all_of(table, within)) {
    fail(Fault::Mismatch, "the table of shared tokens does not fit the two models");
  }
}

}  // namespace

// The session's text in the draft model's ids, token for token, and then the latest drafts.
struct ModelProposer::State final : ProposerState {
  State(Sequence own, std::span<const int32_t> ids) : sequence(std::move(own)), to_drafter(ids) {}

  static Sequence& sequence_of(const DraftJob& job) {
    return static_cast<State&>(*job.state).sequence;
  }

  void rewind(int length) override {
    matched = std::min(matched, length);
    if (length == 0) sequence.rewind(0);  // so that nothing is reused under another cache scope
  }
  void reset() override { sequence.reset(), matched = 0; }
  Sequence* cache() override { return &sequence; }
  bool needs_prefill(int length) const override {
    return length - sequence.resumable(matched) > kMaxRows;
  }
  size_t device_bytes() const override { return sequence.target_bytes(); }

  // Keeps the drafts that were accepted. The anchor is always run again: its logits were not kept.
  void sync(std::span<const int32_t> text) override {
    const int anchor = static_cast<int>(text.size()) - 1;
    const int limit = std::min(anchor, sequence.length());
    int kept = std::min(matched, limit);
    while (kept < limit && sequence.tokens()[kept] == to_drafter[text[kept]]) ++kept;
    sequence.rewind(kept);
    for (const int32_t token : text.subspan(kept)) sequence.append({&to_drafter[token], 1});
    matched = anchor;
  }

  Sequence sequence;
  std::span<const int32_t> to_drafter;
  int matched = 0;  // the length of the prefix that is known to be the session's
};

ModelProposer::ModelProposer(Backend& backend, Loaded<Target> model, TokenMap map,
                             int target_vocabulary)
    : runner_(backend, std::move(model)), to_drafter_(std::move(map.to_drafter)) {
  const int vocabulary = runner_.shape().vocabulary;
  check_table(to_drafter_, target_vocabulary, 0, vocabulary);
  check_table(map.to_target, vocabulary, -1, target_vocabulary);

  std::vector<uint32_t> allowed(mask_words(vocabulary));
  bool masked = false, renumbered = false;
  for (int32_t token = 0; token < vocabulary; ++token) {
    int32_t& id = map.to_target[token];
    allowed[token / 32] |= (id >= 0 ? 1U : 0U) << token % 32;
    masked = masked || id < 0;
    renumbered = renumbered || (id >= 0 && id != token);
    id = std::max(id, 0);
  }
  if (masked) allowed_ = Buffer<uint32_t>(backend, allowed);
  if (renumbered) target_ids_ = Buffer<int32_t>(backend, map.to_target);
}

// Drafts and padding rows may run past the session's context, and the text past the model's own.
std::unique_ptr<ProposerState> ModelProposer::new_state(int context) {
  return std::make_unique<State>(runner_.new_sequence(context + 2 * (kMaxDrafts + 1), false),
                                 to_drafter_);
}

void ModelProposer::observe(std::span<const DraftJob> jobs, RowKind kind, bool padded) {
  std::vector<Request> requests;
  for (const DraftJob& job : jobs) {
    job.state->sync(job.text);
    requests.push_back({.sequence = &State::sequence_of(job)});
  }
  while (prefill_chunk(requests, kind, padded) && kind != RowKind::Prompt) {
  }
}

// Prefills the sequences that lack more tokens than a drafting pass takes. False if none does.
bool ModelProposer::prefill_chunk(std::span<const Request> requests, RowKind kind, bool padded) {
  const int share = kMaxLogitRows / batch_bucket(static_cast<int>(requests.size()));
  const int most = std::min(recurrent() ? kMaxDrafts + 1 : kUsualPending, share);
  std::vector<Chunk> chunks;
  int rows = 0;
  for (const Request& request : requests) {
    Sequence& sequence = *request.sequence;
    if (sequence.pending() <= most || rows == kMaxRows) continue;
    const int own = sequence.chunk_rows(std::min(sequence.pending() - 1, kMaxRows - rows));
    chunks.push_back({&sequence, own});
    rows += own;
  }
  if (chunks.empty()) return false;
  runner_.prefill(std::move(chunks), padded || runner_.backend().captures_graphs(), kind);
  return true;
}

// Runs each sequence's pending tokens and samples the next, in the target's ids and with its noise.
std::vector<Logprob> ModelProposer::next_tokens(std::vector<Request> requests, bool padded) {
  while (prefill_chunk(requests, RowKind::CatchUp, padded)) {
  }
  int least_rows = 0;
  if (padded) {
    for (const Request& each : requests)
      least_rows = std::max(least_rows, each.sequence->pending());
    runner_.pad(requests, std::vector<int>(batch_bucket(static_cast<int>(requests.size()))));
  }
  std::vector<Chunk> chunks;
  std::vector<int32_t> ids;
  std::vector<DraftSequence> spans;  // of one draft each, at the last row that is not padding
  for (const Request& request : requests) {
    const Sequence& sequence = *request.sequence;
    chunks.push_back({request.sequence, std::max(sequence.pending(), least_rows)});
    ids.insert(ids.end(), sequence.tokens().end() - sequence.pending(), sequence.tokens().end());
    spans.push_back({static_cast<int32_t>(ids.size()) - 1, 1});
    ids.resize(ids.size() + chunks.back().rows - sequence.pending());
  }
  const int rows = static_cast<int>(ids.size()), count = static_cast<int>(requests.size());

  runner_.begin(Runner::Pass::Draft);
  StagingBuffer& staging = runner_.staging();
  int32_t* sampled = staging.put(std::vector<int32_t>(rows));
  Logprobs* logprobs = staging.put(std::vector<Logprobs>(rows));
  const int32_t* tokens = staging.put(ids);
  std::vector<SamplingRow> sampling(rows);
  for (int row = 0; row < rows; ++row) sampling[row].slot = row;
  for (int i = 0; i < count; ++i) {
    const Sequence& sequence = *requests[i].sequence;
    const int pending = sequence.pending(), row = spans[i].first_draft;
    sampling[row] =
        requests[i].sampling_row(sequence.length(), row, tokens + row + 1 - pending, pending);
    sampling[row].allowed = allowed_.data();
    sampling[row].logprob_count = 1;
  }
  // With other ids than the target's, sample() would key its noise wrongly. It then only masks,
  // penalizes and finds the best token, and sample_draft_step() samples.
  const int32_t* target_ids = target_ids_.data();
  const DraftSlots slots{staging.put(sampling), sampled};
  for (SamplingRow& row : sampling)
    row.sampling.temperature = target_ids ? 0 : row.sampling.temperature;
  const SamplingRow* sampling_rows = staging.put(sampling);
  const DraftStep step{{count, 1, staging.put(spans), nullptr}, 0};
  const PassGuard guard(chunks);
  const Runner::StagedRows staged = runner_.stage(chunks, RowKind::Speculative);

  Backend& ops = runner_.backend();
  runner_.launch([&] {
    float* logits = runner_.logits();
    const int columns = runner_.shape().vocabulary;
    runner_.forward(staged, tokens, logits);
    ops.sample(logits, rows, columns, sampling_rows, sampled);
    ops.logprobs(logits, rows, columns, sampling_rows, sampled, logprobs);
    if (!target_ids) return;
    ops.drafting().sample_draft_step({logits, columns, target_ids, nullptr}, step, slots, {});
  });
  const Readback host(ops, sampled, logprobs + rows);
  std::vector<Logprob> next(count);
  for (int i = 0; i < count; ++i) {
    const int row = spans[i].first_draft;
    next[i] = {host(sampled)[row], host(logprobs)[row].entries[0].logprob};
  }
  return next;
}

void ModelProposer::propose_on_device(std::span<DraftJob> jobs, const ProposeOptions& options) {
  std::vector<DraftJob*> active;
  for (DraftJob& job : jobs) active.push_back(&job);
  const Stopwatch clock;
  for (int made = 1; !active.empty(); ++made) {
    std::vector<Request> requests(active.size());
    for (size_t i = 0; i < active.size(); ++i) {
      requests[i] = {&State::sequence_of(*active[i]), active[i]->request->sampling};
      requests[i].prompt_length = active[i]->request->prompt_length;
      if (!target_ids_.data()) requests[i].bias = active[i]->request->bias;
    }
    const std::vector<Logprob> next = next_tokens(std::move(requests), options.padded);
    for (size_t i = 0; i < active.size(); ++i) {
      if (next[i].token == kNoToken) continue;  // a broken draft model fails no request
      Sequence& sequence = State::sequence_of(*active[i]);
      // Recurrent state cannot take committed drafts back, so each pass runs them all again.
      const int end = recurrent() ? static_cast<int>(active[i]->text.size()) : sequence.length();
      sequence.commit(std::max(end - sequence.computed(), 0));
      sequence.append({&to_drafter_[next[i].token], 1});
      active[i]->request->drafts.push_back(next[i].token);
      active[i]->confidence.push_back(std::exp(next[i].logprob));
    }
    std::erase_if(active, [&](const DraftJob* job) {
      if (std::ssize(job->confidence) < made || made == job->count) return true;
      return options.worth_another &&
             !options.worth_another(job->confidence, clock.seconds() / made);
    });
  }
}

}  // namespace draftline
