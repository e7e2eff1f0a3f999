#include "runner/runner.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace draftline {
namespace {

constexpr int kPrefillUnit = 64;  // a padded prefill has a multiple of this many rows
constexpr int kPaddingContext = std::max(kPrefillUnit, kMaxDrafts + 1) + 1;

int next_serial() {
  static std::atomic<int> runners;
  return runners++;
}

}  // namespace

int batch_bucket(int requests) {
  // 42 requests are the most that leave room for two drafts each.
  constexpr int kBuckets[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 42, 64, 96, kMaxLogitRows};
  return *std::ranges::lower_bound(kBuckets, requests);
}

Runner::Runner(Backend& backend, Loaded<Target> target)
    : backend_(backend),
      serial_(next_serial()),
      target_(std::move(target)),
      staging_(backend),
      logits_(backend, size_t{kMaxLogitRows} * shape().vocabulary),
      logprobs_(backend, kMaxLogitRows) {}

Sequence Runner::new_sequence(int context, bool with_draft_cache) const {
  if (!with_draft_cache) return {backend_, context, shape()};
  return {backend_, context, shape(), &drafter_->cache_layout(), drafter_->lookahead()};
}

// A sequence of `length` uncomputed tokens, for rows whose results nobody reads.
Sequence& Runner::padding(int length, bool with_draft_cache) {
  std::optional<Sequence>& sequence = padding_[with_draft_cache ? 1 : 0];
  if (!sequence) sequence.emplace(new_sequence(kPaddingContext, with_draft_cache));
  sequence->rewind(0);
  sequence->append(std::vector<int32_t>(length));
  return *sequence;
}

void Runner::pad(std::vector<Request>& requests, std::span<const int> drafts) {
  const bool in_graph = requests.front().sequence->draft_cache() != nullptr;
  const auto real = std::ssize(requests);
  if (real < std::ssize(drafts))
    requests.resize(drafts.size(), {.sequence = &padding(1, in_graph)});
  for (size_t i = 0; i < requests.size(); ++i) {
    Request& request = requests[i];
    const int room = request.sequence->context() - request.sequence->length() - 1;
    if (in_graph && request.drafts.empty()) {
      request.graph_drafts = std::min(drafts[i], room);
    } else {
      request.drafts.resize(std::min(drafts[i], room));
    }
  }
  // Padding requests share one sequence. Staging a longer one later could move its recurrent log
  // from under an earlier one's slice.
  std::ranges::sort(requests.begin() + real, requests.end(), std::greater(), &Request::rows);
}

void Runner::begin(Pass pass) {
  staging_.clear();
  staging_.add_to_key(serial_);
  staging_.add_to_key(static_cast<int>(pass));
}

Runner::StagedRows Runner::stage(std::span<const Chunk> chunks, RowKind kind, int longest_slice) {
  const auto has_draft_cache = [](const Chunk& chunk) { return chunk.sequence->draft_cache(); };
  const bool observed = std::ranges::any_of(chunks, has_draft_cache);
  if (observed) drafter_->before_pass(chunks);
  std::vector<SequenceSlice> slices, draft_slices;
  for (const auto& [sequence, rows] : chunks) {
    slices.push_back(sequence->stage(rows, kind));
    draft_slices.push_back(sequence->stage_draft(rows));
  }
  StagedRows staged{staging_.put_batch(std::move(slices), longest_slice)};
  staging_.add_to_key(observed);
  if (observed) staged.draft_batch = staging_.put_batch(std::move(draft_slices), longest_slice);
  return staged;
}

void Runner::launch(const std::function<void()>& ops) {
  staging_.upload();
  backend_.run(staging_.key(), ops);
}

void Runner::forward(const StagedRows& rows, const int32_t* tokens, float* logits) const {
  const AuxHidden* aux_hidden = rows.draft_batch ? &drafter_->aux_hidden() : nullptr;
  target_.model->forward(backend_, rows.batch, tokens, aux_hidden, logits);
}

std::span<const float> Runner::compute(std::span<const Chunk> chunks, RowKind kind, float* logits,
                                       bool to_host) {
  std::vector<int32_t> ids;
  for (const auto& [sequence, rows] : chunks) {
    const auto first = sequence->tokens().begin() + sequence->computed();
    ids.insert(ids.end(), first, first + rows);
  }
  // Rounding the bound up lets prompts of different lengths share a graph.
  const int longest = round_up(std::ranges::max(chunks, {}, &Chunk::rows).rows, kPageSize);
  begin(Pass::Prefill);
  staging_.add_to_key(logits != nullptr);
  const int32_t* tokens = staging_.put(ids);
  const PassGuard guard(chunks);
  const StagedRows staged = stage(chunks, kind, std::min(longest, static_cast<int>(ids.size())));
  std::function<void()> observe;
  if (staged.draft_batch) observe = drafter_->stage_observe(chunks, tokens, *staged.draft_batch);
  launch([&] {
    forward(staged, tokens, logits);
    if (observe) observe();
  });
  if (staged.draft_batch) drafter_->after_pass(chunks);
  const size_t count = to_host ? ids.size() * shape().vocabulary : 0;
  const void* host = backend_.fetch(logits_.data(), count * sizeof(float));
  for (const auto& [sequence, rows] : chunks) sequence->commit(rows);
  return {static_cast<const float*>(host), count};
}

void Runner::prefill(std::vector<Chunk> chunks, bool padded, RowKind kind) {
  int rows = 0;
  for (const Chunk& chunk : chunks) rows += chunk.rows;
  if (const int spare = round_up(rows, kPrefillUnit) - rows; padded && spare > 0) {
    chunks.push_back({&padding(spare, chunks.front().sequence->draft_cache() != nullptr), spare});
  }
  compute(chunks, kind, nullptr, false);
}

std::span<const float> Runner::evaluate(Chunk chunk, bool to_host) {
  const RowKind kind = chunk.rows <= kMaxDrafts + 1 ? RowKind::Speculative : RowKind::Prompt;
  return compute({&chunk, 1}, kind, logits(), to_host);
}

std::vector<VerifyResult> Runner::verify(std::span<const Request> requests, int longest) {
  std::vector<Chunk> chunks;
  std::vector<int32_t> ids;
  for (const Request& request : requests) {
    chunks.push_back({request.sequence, request.rows()});
    const size_t first_row = ids.size();
    ids.push_back(request.sequence->tokens().back());
    ids.insert(ids.end(), request.drafts.begin(), request.drafts.end());
    ids.resize(first_row + request.rows());
  }
  const int rows = static_cast<int>(ids.size());
  if (rows > kMaxLogitRows) fail(Fault::Argument, "a step holds at most ", kMaxLogitRows, " rows");

  // These four are neighbours, so that one copy brings them back.
  begin(Pass::Verify);
  int64_t* clock = staging_.put(std::vector<int64_t>(2));  // before and after drafting
  int32_t* tokens = staging_.put(ids);
  int32_t* sampled = staging_.put(std::vector<int32_t>(rows));
  int32_t* accepted = staging_.put(std::vector<int32_t>(requests.size()));

  std::vector<SamplingRow> sampling;
  for (const Request& request : requests) {
    const int first_row = static_cast<int>(sampling.size());
    for (int i = 0; i < request.rows(); ++i) {
      const int position = request.sequence->length() + i;
      sampling.push_back(request.sampling_row(position, first_row + i, tokens + first_row, i + 1));
      sampling.back().logprob_count = request.logprob_count;
    }
  }
  const SamplingRow* sampling_rows = staging_.put(sampling);
  const PassGuard guard(chunks);
  const StagedRows staged = stage(chunks, RowKind::Speculative, longest + 1);
  std::function<void()> observe;
  if (staged.draft_batch) observe = drafter_->stage_observe(chunks, tokens, *staged.draft_batch);
  const GraphKey observe_key = staging_.key();  // a proper prefix of the step's, so it is distinct

  const bool scored = std::ranges::any_of(requests, &Request::logprob_count);
  staging_.add_to_key(scored);
  std::function<void()> draft;
  if (std::ranges::any_of(requests, &Request::graph_drafts)) {
    draft = drafter_->stage_drafts(requests, tokens, longest);
  }

  const auto propose = [&] {
    backend_.read_clock(&clock[0]);
    draft();
    backend_.read_clock(&clock[1]);
  };
  const auto sample_and_accept = [&] {
    const int vocabulary = shape().vocabulary;
    backend_.sample(logits(), rows, vocabulary, sampling_rows, sampled);
    if (scored) backend_.logprobs(logits(), rows, vocabulary, sampling_rows, sampled, logprobs());
    backend_.accept(staged.batch, tokens, sampled, accepted);
  };
  launch([&] {
    if (draft) propose();
    forward(staged, tokens, logits());
    sample_and_accept();
  });
  // The results do not depend on the draft cache, so the host reads them while that is extended.
  const auto extend_draft_caches = [&] {
    if (observe) backend_.run(observe_key, observe);
    drafter_->after_pass(chunks);
  };
  const Readback host(backend_, clock, accepted + requests.size(),
                      staged.draft_batch ? extend_draft_caches : std::function<void()>());

  std::vector<VerifyResult> results;
  const double draft_seconds = 1e-9 * static_cast<double>(host(clock)[1] - host(clock)[0]);
  const int32_t *input = host(tokens), *output = host(sampled), *count = host(accepted);
  for (const Request& request : requests) {
    results.push_back({.drafts = {input + 1, input + request.rows()},
                       .tokens = {output, output + *count++ + 1},
                       .draft_seconds = draft_seconds});
    input += request.rows(), output += request.rows();
  }
  if (scored) fetch_logprobs(requests, rows, results);
  return results;
}

void Runner::fetch_logprobs(std::span<const Request> requests, int rows,
                            std::span<VerifyResult> results) {
  const auto* row = Readback(backend_, logprobs(), logprobs() + rows)(logprobs());
  for (size_t r = 0; r < requests.size(); row += requests[r++].rows()) {
    const int count = requests[r].logprob_count;
    for (size_t i = 0; count > 0 && i < results[r].tokens.size(); ++i) {
      auto& entries = results[r].logprobs.emplace_back(row[i].entries, row[i].entries + count);
      std::erase_if(entries, [](const Logprob& entry) { return entry.token == kNoToken; });
    }
  }
}

}  // namespace draftline
