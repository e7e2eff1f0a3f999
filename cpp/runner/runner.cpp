// The runner's prefill and scoring passes, and the padding and staging that all passes share. To
// stage an input is to put it in the buffer that a CUDA graph reads (staging.h). A pass writes the
// sequences' caches and the runner's logits. verify.cpp has the speculative step.
#include "runner/runner.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace draftline {
namespace {

constexpr int kPaddingContext = std::max(kPrefillUnit, kMaxDrafts + 1) + 1;

int next_serial() {
  static std::atomic<int> runners;
  return runners++;
}

int total_rows(std::span<const Chunk> chunks) {
  int rows = 0;
  for (const Chunk& chunk : chunks) rows += chunk.rows;
  return rows;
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
      staging_(backend, shape().max_rows),
      logits_(backend, size_t{kMaxLogitRows} * shape().vocabulary),
      logprobs_(backend, kMaxLogitRows),
      masks_(backend, kMaxLogitRows * mask_words(shape().vocabulary)) {}

ExpertReads Runner::expert_reads() const {
  ExpertReads total;
  for (const auto& cache : target_.storage.expert_caches) {
    const ExpertReads own = cache->reads();
    total.reads += own.reads, total.misses += own.misses;
  }
  return total;
}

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
  const bool with_draft_cache = requests.front().sequence->draft_cache() != nullptr;
  const bool in_graph = std::ranges::any_of(requests, &Request::graph_drafts);
  const auto real = std::ssize(requests);
  if (real < std::ssize(drafts))
    requests.resize(drafts.size(), {.sequence = &padding(1, with_draft_cache)});
  for (size_t i = 0; i < requests.size(); ++i) {
    Request& request = requests[i];
    const int room = request.sequence->context() - request.sequence->length() - 1;
    const int count = std::min(drafts[i], room);
    if (in_graph) request.graph_drafts = count;
    if (!in_graph || !request.drafts.empty()) request.drafts.resize(count);
  }
  // Padding requests share one sequence. Staging a longer one later could move its recurrent log
  // from under an earlier one's slice.
  std::ranges::sort(requests.begin() + real, requests.end(), std::greater(), &Request::rows);
}

void Runner::begin(Pass pass) {
  save_paused();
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
                                       bool to_host, std::span<const int> logprob_counts) {
  std::vector<int32_t> ids;
  for (const auto& [sequence, rows] : chunks) {
    const auto first = sequence->tokens().begin() + sequence->computed();
    ids.insert(ids.end(), first, first + rows);
  }
  // Rounding the bound up lets prompts of different lengths share a graph.
  const int longest = round_up(std::ranges::max(chunks, {}, &Chunk::rows).rows, kPageSize);
  begin(Pass::Prefill);
  staging_.add_to_key(logits != nullptr);
  staging_.add_to_key(logprob_counts.empty());
  const int32_t* tokens = staging_.put(ids);
  std::function<void()> score;
  if (!logprob_counts.empty()) score = stage_scores(chunks, logprob_counts);
  const PassGuard guard(chunks);
  const StagedRows staged = stage(chunks, kind, std::min(longest, static_cast<int>(ids.size())));
  std::function<void()> observe;
  if (staged.draft_batch) observe = drafter_->stage_observe(chunks, tokens, *staged.draft_batch);
  launch([&] {
    forward(staged, tokens, logits);
    if (score) score();
    if (observe) observe();
  });
  if (staged.draft_batch) drafter_->after_pass(chunks);
  const size_t count = to_host ? ids.size() * shape().vocabulary : 0;
  const void* host = backend_.fetch(logits_.data(), count * sizeof(float));
  for (const auto& [sequence, rows] : chunks) sequence->commit(rows);
  return {static_cast<const float*>(host), count};
}

void Runner::pad(std::vector<Chunk>& chunks) {
  const int rows = total_rows(chunks), spare = round_up(rows, kPrefillUnit) - rows;
  if (spare == 0) return;
  chunks.push_back({&padding(spare, chunks.front().sequence->draft_cache() != nullptr), spare});
}

void Runner::prefill(std::vector<Chunk> chunks, bool padded, RowKind kind) {
  if (padded) pad(chunks);
  compute(chunks, kind, nullptr, false);
}

std::span<const float> Runner::evaluate(Chunk chunk, bool to_host) {
  const RowKind kind = chunk.rows <= kMaxDrafts + 1 ? RowKind::Speculative : RowKind::Prompt;
  return compute({&chunk, 1}, kind, logits(), to_host);
}

std::span<const Logprobs> Runner::score(std::vector<Chunk> chunks, std::vector<int> logprob_counts,
                                        bool padded) {
  const int rows = total_rows(chunks);
  if (padded) pad(chunks);
  logprob_counts.resize(chunks.size());
  compute(chunks, RowKind::Prompt, logits(), false, logprob_counts);
  return fetch_logprobs(rows);
}

// Stages each row's next token, and returns the op call that finds its logprobs.
std::function<void()> Runner::stage_scores(std::span<const Chunk> chunks,
                                           std::span<const int> logprob_counts) {
  std::vector<int32_t> next;
  std::vector<SamplingRow> sampling;
  for (size_t c = 0; c < chunks.size(); ++c) {
    const auto& [sequence, rows] = chunks[c];
    for (int i = 1; i <= rows; ++i) {
      sampling.push_back(
          {.slot = static_cast<int>(next.size()), .logprob_count = logprob_counts[c]});
      next.push_back(logprob_counts[c] > 0 ? sequence->tokens()[sequence->computed() + i] : 0);
    }
  }
  const int rows = static_cast<int>(next.size());
  const int32_t* tokens = staging_.put(next);
  const SamplingRow* sampling_rows = staging_.put(sampling);
  return [this, rows, sampling_rows, tokens] {
    backend_.logprobs(logits(), rows, shape().vocabulary, sampling_rows, tokens, logprobs());
  };
}

std::span<const Logprobs> Runner::fetch_logprobs(int rows) {
  return {Readback(backend_, logprobs(), logprobs() + rows)(logprobs()), static_cast<size_t>(rows)};
}

}  // namespace draftline
