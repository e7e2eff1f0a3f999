#include "speculate/mtp_proposer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/stopwatch.h"

namespace draftline {
namespace {

// A token outside the shortlist ends a chain. At about 3 in 100, that costs what the smaller LM
// head saves.
constexpr size_t kRecentTokens = 128;
constexpr int kTokensPerMiss = 32;

}  // namespace

MtpProposer::MtpProposer(Runner& runner, Loaded<MtpHead> head, bool always_shortlist)
    : runner_(runner),
      backend_(runner.backend()),
      loaded_(std::move(head)),
      head_(*loaded_.model),
      always_shortlist_(always_shortlist) {
  runner.attach(*this);
}

float* MtpProposer::hidden_row(int index) const {
  return head_.hidden_states() + static_cast<size_t>(index) * runner_.shape().hidden_size;
}

// A graph cannot follow each sequence's pages to a hidden state, so the one before each chunk is
// copied to a fixed row beforehand.
void MtpProposer::before_pass(std::span<const Chunk> chunks) {
  const size_t row_bytes = head_.shape().aux_caches.front().row_bytes;
  int index = head_.first_kept_row();
  for (const auto& [sequence, rows] : chunks) {
    const void* kept = sequence->draft_row(sequence->computed() - 1);
    backend_.copy(hidden_row(index++), kept ? kept : hidden_row(head_.zero_row()), row_bytes);
  }
}

// Any of the pass's rows may turn out to be the last that is committed, so all are kept.
void MtpProposer::after_pass(std::span<const Chunk> chunks) {
  const size_t row_bytes = head_.shape().aux_caches.front().row_bytes;
  int row = 0;
  for (const auto& [sequence, rows] : chunks) {
    const int end = sequence->computed() + rows;
    for (int position = sequence->computed(); position < end;) {
      const int count = std::min(end - position, kPageSize - position % kPageSize);
      if (std::byte* kept = sequence->draft_row(position)) {
        backend_.copy(kept, hidden_row(row), count * row_bytes);
      }
      position += count, row += count;
    }
  }
}

// The chain wrote its cache entries from the head's guesses at the hidden states. These replace
// them.
std::function<void()> MtpProposer::stage_observe(std::span<const Chunk> chunks,
                                                 const int32_t* tokens, const ForwardBatch& batch) {
  if (head_.reads_target_cache()) return {};
  std::vector<int32_t> previous;
  int kept = head_.first_kept_row();
  for (const Chunk& chunk : chunks) {
    previous.push_back(kept++);
    for (int i = 1; i < chunk.rows; ++i) previous.push_back(static_cast<int>(previous.size()) - 1);
  }
  const MtpRows rows{batch, tokens, batch.row_count, nullptr, runner_.staging().put(previous)};
  return [this, rows] { head_.extend_cache(backend_, rows); };
}

void MtpProposer::propose_on_device(std::span<DraftJob> jobs, const ProposeOptions& options) {
  for (DraftJob& job : jobs) {
    job.request->graph_drafts = job.count;
    if (options.worth_another || options.logits) draft_to_host(job, options);
  }
}

std::function<void()> MtpProposer::stage_drafts(std::span<const Request> requests, int32_t* tokens,
                                                int /*longest*/) {
  return [this, chain = stage_chain(requests, tokens)] {
    for (const ChainStep& step : chain.steps) run(chain, step);
  };
}

bool MtpProposer::suits_shortlist(const Request& request) const {
  const std::span text(request.sequence->tokens());
  const auto recent = text.last(std::min(text.size(), kRecentTokens));
  const auto misses = std::ranges::count_if(
      recent, [&](int32_t token) { return !std::ranges::binary_search(head_.shortlist(), token); });
  return always_shortlist_ || misses * kTokensPerMiss <= std::ssize(recent);
}

// One row for each request, which reads the anchor in step 0 and then the latest draft.
ForwardBatch MtpProposer::stage_rows(std::span<const Request* const> requests, int step) {
  std::vector<SequenceSlice> slices;
  for (const Request* request : requests) {
    Sequence& sequence = *request->sequence;
    const int anchor = sequence.computed();
    slices.push_back(
        head_.reads_target_cache()
            ? SequenceSlice{sequence.target_pages(), 0, 1, anchor}
            : SequenceSlice{sequence.stage_draft(step + 1).pages, 0, 1, anchor + step});
  }
  ForwardBatch batch = runner_.staging().put_batch(slices);
  if (!head_.reads_target_cache()) return batch;
  // RoPE takes positions from the rows, and attention from the slices. Every query is rotated as
  // the anchor's, but sees only the keys before it, since the target has yet to run the anchor.
  for (SequenceSlice& slice : slices) slice.position = std::max(slice.position - 1, 0);
  batch.slices = runner_.staging().put_batch(std::move(slices)).slices;
  return batch;
}

// Every request that drafts takes every step, so that the graph does not depend on how the drafts
// are split between them. A draft that is not wanted goes to a spare slot.
MtpProposer::Chain MtpProposer::stage_chain(std::span<const Request> requests, int32_t* tokens) {
  std::vector<const Request*> drafting;
  std::vector<int32_t> anchor_rows, kept_rows;
  std::vector<DraftSequence> spans;
  int rows = 0, kept = head_.first_kept_row(), steps = 0;
  bool shortlisted = !head_.shortlist().empty();
  for (const Request& request : requests) {
    if (request.graph_drafts > 0) {
      spans.push_back({static_cast<int32_t>(drafting.size()), 1});
      drafting.push_back(&request);
      anchor_rows.push_back(rows);
      kept_rows.push_back(kept);
      steps = std::max(steps, request.graph_drafts);
      shortlisted = shortlisted && suits_shortlist(request);
    }
    rows += request.rows(), ++kept;
  }

  StagingBuffer& staging = runner_.staging();
  staging.add_to_key(shortlisted);
  const int count = static_cast<int>(drafting.size());
  const auto first_spare = static_cast<int>(staging.put(std::vector<int32_t>(count)) - tokens);
  const int32_t* hidden_index = staging.put(kept_rows);
  Chain chain{{}, tokens, shortlisted, {count, 1, staging.put(spans), nullptr}};
  for (int step = 0; step < steps; ++step) {
    std::vector<int32_t> inputs;
    std::vector<SamplingRow> sampling;
    for (int i = 0; i < count; ++i) {
      const Request& request = *drafting[i];
      const int known = std::min(step, request.graph_drafts) + 1;  // the anchor and earlier drafts
      const int slot = step < request.graph_drafts ? anchor_rows[i] + known : first_spare + i;
      inputs.push_back(anchor_rows[i] + known - 1);
      sampling.push_back(request.sampling_row(request.sequence->computed() + step + 1, slot,
                                              tokens + anchor_rows[i], known));
      sampling.back().logprob_count = 1;  // for draft_to_host()
    }
    const ForwardBatch batch = stage_rows(drafting, step);
    chain.steps.push_back(
        {{batch, tokens, rows, staging.put(inputs), hidden_index}, staging.put(sampling)});
    hidden_index = nullptr;
  }
  return chain;
}

int MtpProposer::logit_columns(const Chain& chain) const {
  return chain.shortlisted ? static_cast<int>(head_.shortlist().size())
                           : runner_.shape().vocabulary;
}

void MtpProposer::run(const Chain& chain, const ChainStep& step) const {
  float* logits = runner_.logits();
  head_.forward(backend_, step.rows, chain.shortlisted, logits);
  if (chain.shortlisted) {
    // sample() would key its noise by column, where the target's is keyed by token.
    backend_.drafting().sample_draft_step(
        {logits, logit_columns(chain), head_.device_shortlist(), nullptr}, {chain.sequences, 0},
        {step.sampling_rows, chain.tokens}, {});
  } else {
    backend_.sample(logits, chain.sequences.count, logit_columns(chain), step.sampling_rows,
                    chain.tokens, /*fallback=*/0);
  }
}

// Makes the request's graph_drafts now, and stops once another is not worth its time. A draft's
// confidence is the probability that the head gave it.
void MtpProposer::draft_to_host(DraftJob& job, const ProposeOptions& options) {
  const Stopwatch clock;
  Request& request = *job.request;
  const Chunk chunk{request.sequence, job.count};
  runner_.begin(Runner::Pass::Draft);
  before_pass({&chunk, 1});
  StagingBuffer& staging = runner_.staging();
  int32_t* tokens = staging.put(std::vector(1 + job.count, job.text.back()));
  int32_t* sampled_columns = staging.put(std::vector<int32_t>(1 + job.count));
  const Chain chain = stage_chain({&request, 1}, tokens);
  staging.upload();

  request.graph_drafts = 0;
  const int columns = logit_columns(chain);
  const std::span<const int32_t> ids = head_.shortlist();
  const auto read = [&](const auto* address, int count) {
    return Readback(backend_, address, address + count)(address);
  };
  for (int made = 1; made <= job.count; ++made) {
    const ChainStep& step = chain.steps[made - 1];
    run(chain, step);
    const int32_t token = request.drafts.emplace_back(*read(tokens + made, 1));
    if (options.logits) {
      const float* logits = read(runner_.logits(), columns);
      options.logits->insert(options.logits->end(), logits, logits + columns);
    }
    const auto column = static_cast<int32_t>(
        chain.shortlisted ? std::ranges::lower_bound(ids, token) - ids.begin() : token);
    backend_.upload(sampled_columns + made, &column, sizeof(column));
    backend_.logprobs(runner_.logits(), 1, columns, step.sampling_rows, sampled_columns,
                      runner_.logprobs());
    const float chance = std::exp(read(runner_.logprobs(), 1)->entries[0].logprob);
    job.confidence.push_back(std::isnan(chance) ? 0 : chance);
    if (options.worth_another && !options.worth_another(job.confidence, clock.seconds() / made)) {
      break;
    }
  }
}

}  // namespace draftline
