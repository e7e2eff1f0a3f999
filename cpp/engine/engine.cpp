#include "engine/engine.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <utility>

#include "engine/fit.h"
#include "speculate/model_drafter.h"

namespace draftline {
namespace {

enum PassKind : int { kCompute, kCycle, kObserve, kGuess };

constexpr int kPrefillUnit = 64;  // padded prefills are multiples of this
constexpr int kFillerContext = std::max(kPrefillUnit, kMaxDrafts + 1) + 1;

int next_serial() {
  static std::atomic<int> engines;
  return engines++;
}

int rows_of(const Request& request) { return 1 + request.draft_count(); }

// A draw that sees the computed tokens and the first `seen` of the sequence's rows at `rows`.
SamplingRow sampling_row_for(const Request& request, int position, int slot, const int32_t* rows,
                             int seen) {
  SamplingRow params{.sampling = request.sampling, .position = position, .slot = slot};
  if (request.sampling.penalizes()) {
    const std::span<const TokenCount> history = request.sequence->history(request.prompt_length);
    params.history = history.data();
    params.history_length = static_cast<int32_t>(history.size());
    params.recent = rows;
    params.recent_length = seen;
    params.reply_start = request.prompt_length - request.sequence->computed();
  }
  return params;
}

template <typename T>
std::vector<T> copy_to_host(Backend& backend, const T* device, size_t count) {
  const auto* host = static_cast<const T*>(backend.fetch(device, count * sizeof(T)));
  return {host, host + count};
}

// Neighbours in the mailbox, brought back in one copy. It lasts until the back end's next call.
class Fetched {
 public:
  Fetched(Backend& backend, const void* begin, const void* end,
          const std::function<void()>& meanwhile = {})
      : device_(static_cast<const std::byte*>(begin)),
        host_(static_cast<const std::byte*>(
            backend.fetch(begin, static_cast<const std::byte*>(end) - device_, meanwhile))) {}

  template <typename T>
  const T* operator()(const T* device) const {
    return reinterpret_cast<const T*>(host_ +
                                      (reinterpret_cast<const std::byte*>(device) - device_));
  }

 private:
  const std::byte* device_;
  const std::byte* host_;
};

}  // namespace

void Verdict::keep(size_t count) {
  drafts.resize(count);
  tokens.resize(std::min(tokens.size(), count + 1));
  confidence.resize(std::min(confidence.size(), count));
}

Engine::Engine(std::shared_ptr<Backend> backend, const std::string& target_path,
               const std::optional<std::string>& drafter_path, const DraftOptions& draft_options)
    : Engine(std::move(backend), GgufFile(target_path),
             drafter_path ? std::make_unique<GgufFile>(*drafter_path).get() : nullptr,
             draft_options) {}

Engine::Engine(std::shared_ptr<Backend> backend, const GgufFile& target_file,
               const GgufFile* drafter_file, const DraftOptions& draft_options)
    : backend_(std::move(backend)), serial_(next_serial()), mailbox_(*backend_) {
  DraftOptions options = draft_options;
  options.shortlist_by_default = !backend_->is_gpu();
  const auto load = [&](auto&... destination) {
    Loader target_loader(target_file, destination...);
    target_ = load_target(target_loader);
    Footprint footprint = target_loader.footprint();
    if (!drafter_file) return footprint;
    Loader drafter_loader(*drafter_file, destination...);
    drafter_ = load_drafter(drafter_loader, target_.get(), options);
    return footprint += drafter_loader.footprint();
  };
  // A dry run finds every fault before gigabytes are moved.
  const Footprint footprint = load(backend_->traits());
  check_models_fit(*backend_, target_file.path(), footprint, *target_, drafter_.get());
  load(*backend_, storage_);
  logits_ = Buffer<float>(*backend_, size_t{kMaxLogitRows} * shape().vocabulary);
  scores_ = Buffer<Logprobs>(*backend_, kMaxLogitRows);
}

Engine::~Engine() = default;

void Engine::load_model_drafter(const std::string& path, TokenMap map) {
  model_drafter_ =
      std::make_unique<ModelDrafter>(backend_, path, std::move(map), shape().vocabulary);
}

void Engine::check_context(int context, bool with_draft_cache) const {
  check_context_fits(*backend_, context, *target_, with_draft_cache ? drafter_.get() : nullptr,
                     with_draft_cache && model_drafter_ ? &model_drafter_->shape() : nullptr);
}

Sequence Engine::new_sequence(int context, bool with_draft_cache) {
  if (!with_draft_cache) return {*backend_, context, shape()};
  // The drafter also observes the rows of an n-gram match, which may outnumber its block's.
  const int rows = std::max(drafter_->block_size(), drafter_->max_drafts() + 1);
  return {*backend_, context, shape(), &drafter_->shape(), std::max(rows, kLookupDrafts + 1)};
}

Sequence& Engine::filler(int length, bool with_draft_cache) {
  std::optional<Sequence>& filler = fillers_[with_draft_cache ? 1 : 0];
  if (!filler) filler.emplace(new_sequence(kFillerContext, with_draft_cache));
  filler->rewind(0);
  filler->append(std::vector<int32_t>(length));
  return *filler;
}

Engine::TargetPass Engine::stage_target(std::span<const Run> runs, Rows kind) {
  std::vector<SequenceSlice> own, observed;
  for (const auto& [sequence, rows] : runs) {
    own.push_back(sequence->stage(rows, kind));
    observed.push_back(sequence->stage_draft(rows));
  }
  TargetPass pass{mailbox_.put_batch(own)};
  if (std::ranges::any_of(observed, [](const SequenceSlice& each) { return each.pages; })) {
    pass.observed = mailbox_.put_batch(observed);
  }
  return pass;
}

// The requests' rows lie end to end in `host_tokens`, and in `tokens` on the device. Each draft is
// drawn straight into its row.
DraftPass Engine::stage_block(std::span<const Request> requests,
                              std::span<const int32_t> host_tokens, int32_t* tokens) {
  std::vector<SequenceSlice> slices;
  std::vector<int32_t> inputs, select, anchors;
  std::vector<SamplingRow> sampling_rows;
  std::vector<DraftSequence> draft_sequences;
  int first_row = 0, longest = 0;
  for (const Request& request : requests) {
    if (request.block_drafts > 0) {
      Sequence& sequence = *request.sequence;
      const int anchor = sequence.computed();
      const int block = drafter_->block_size();
      draft_sequences.push_back({static_cast<int32_t>(sampling_rows.size()), request.block_drafts});
      anchors.push_back(host_tokens[first_row]);
      longest = std::max(longest, request.block_drafts);
      for (int j = 1; j <= request.block_drafts; ++j) {
        select.push_back(static_cast<int32_t>(inputs.size()) + drafter_->first_row() + j - 1);
        sampling_rows.push_back(
            sampling_row_for(request, anchor + j, first_row + j, tokens + first_row, 1));
        sampling_rows.back().logprob_count = 1;  // for draft()
      }
      slices.push_back(sequence.stage_draft(block));
      inputs.push_back(host_tokens[first_row]);
      inputs.insert(inputs.end(), block - 1, drafter_->mask_token());
    }
    first_row += rows_of(request);
  }
  return {mailbox_.put_batch(slices),
          mailbox_.put(inputs),
          static_cast<int>(sampling_rows.size()),
          mailbox_.put(select),
          mailbox_.put(sampling_rows),
          logits_.data(),
          tokens,
          {static_cast<int>(draft_sequences.size()), longest, mailbox_.put(draft_sequences),
           mailbox_.put(anchors)}};
}

void Engine::run_target(const TargetPass& pass, const int32_t* tokens, float* logits) {
  target_->forward(*backend_, pass.batch, tokens, pass.observed ? &drafter_->aux_hidden() : nullptr,
                   logits);
}

std::span<const float> Engine::compute(std::span<const Run> runs, Rows kind, float* logits,
                                       bool deliver) {
  std::vector<int32_t> ids;
  for (const auto& [sequence, rows] : runs) {
    const auto first = sequence->tokens().begin() + sequence->computed();
    ids.insert(ids.end(), first, first + rows);
  }
  mailbox_.clear();
  const int32_t* tokens = mailbox_.put(ids);
  const PassGuard guard(runs);
  TargetPass pass = stage_target(runs, kind);
  mailbox_.send();
  // A loose bound lets prompts of different lengths share a key.
  ForwardBatch& batch = pass.batch;
  batch.longest_slice = std::min(round_up(batch.longest_slice, kPageSize), batch.row_count);
  backend_->run({serial_, kCompute, batch.row_count, batch.slice_count, batch.longest_slice,
                 pass.observed.has_value(), logits != nullptr},
                [&] {
                  run_target(pass, tokens, logits);
                  if (pass.observed) drafter_->extend_cache(*backend_, *pass.observed);
                });
  const size_t count = deliver ? ids.size() * shape().vocabulary : 0;
  const void* host = backend_->fetch(logits_.data(), count * sizeof(float));
  for (const auto& [sequence, rows] : runs) sequence->commit(rows);
  return {static_cast<const float*>(host), count};
}

void Engine::prefill(Sequence& sequence, int rows) { prefill({Run{&sequence, rows}}, false); }

void Engine::prefill(std::vector<Run> runs, bool padded, Rows kind) {
  int rows = 0;
  for (const Run& run : runs) rows += run.rows;
  if (const int spare = round_up(rows, kPrefillUnit) - rows; padded && spare > 0) {
    runs.push_back({&filler(spare, runs.front().sequence->draft_cache() != nullptr), spare});
  }
  compute(runs, kind, nullptr, false);
}

std::span<const float> Engine::evaluate(Sequence& sequence, int rows, bool deliver) {
  const Rows kind = rows <= kMaxDrafts + 1 ? Rows::Tentative : Rows::Prompt;
  return compute(std::array{Run{&sequence, rows}}, kind, logits_.data(), deliver);
}

// The drafts land after the anchor in the pass's tokens.
DraftPass Engine::run_block(const Request& request, int32_t anchor) {
  mailbox_.clear();
  int32_t* tokens = mailbox_.put(std::vector<int32_t>(1 + request.block_drafts, anchor));
  DraftPass pass = stage_block({&request, 1}, {&anchor, 1}, tokens);
  pass.confidence = mailbox_.put(std::vector<float>(request.block_drafts));
  mailbox_.send();
  drafter_->propose(*backend_, pass);
  return pass;
}

Proposal Engine::propose(Sequence& sequence, int32_t anchor, int drafts) {
  if (drafts == 0) return {};
  const DraftPass pass = run_block({.sequence = &sequence, .block_drafts = drafts}, anchor);
  return {
      copy_to_host(*backend_, pass.tokens + 1, drafts),
      copy_to_host(*backend_, pass.logits, static_cast<size_t>(drafts) * drafter_->logit_columns()),
      copy_to_host(*backend_, pass.confidence, drafter_->has_confidence() ? drafts : 0)};
}

Proposal Engine::draft(const Request& request) {
  const int drafts = request.block_drafts;
  const DraftPass pass = run_block(request, request.sequence->tokens().back());
  Proposal proposal{copy_to_host(*backend_, pass.tokens + 1, drafts)};
  if (drafter_->has_confidence()) {
    proposal.confidence = copy_to_host(*backend_, pass.confidence, drafts);
    return proposal;
  }
  // Without a head for it, the confidence is the probability that the drafter gave its own choice.
  std::vector<int32_t> columns = proposal.tokens;
  for (int32_t& each : columns) each = drafter_->column_of(each);
  backend_->upload(pass.tokens + 1, columns.data(), columns.size() * sizeof(int32_t));
  backend_->logprobs(pass.logits, drafts, drafter_->logit_columns(), pass.sampling_rows,
                     pass.tokens, scores_.data());
  for (const Logprobs& scores : copy_to_host(*backend_, scores_.data(), drafts)) {
    proposal.confidence.push_back(std::exp(scores.entries[0].logprob));
  }
  return proposal;
}

std::vector<Verdict> Engine::cycle(std::span<const Request> requests, CycleOptions options) {
  std::vector<Run> runs;
  std::vector<int32_t> exchange;
  for (const Request& request : requests) {
    runs.push_back({request.sequence, rows_of(request)});
    const size_t first_row = exchange.size();
    exchange.push_back(request.sequence->tokens().back());
    exchange.insert(exchange.end(), request.drafts.begin(), request.drafts.end());
    exchange.resize(first_row + rows_of(request));
  }
  const int rows = static_cast<int>(exchange.size());
  if (rows > kMaxLogitRows) fail(Fault::Argument, "a cycle holds at most ", kMaxLogitRows, " rows");

  // These come back together: the times around the drafter's pass, its confidences, and an array
  // of each row's token, each row's draw and each request's count.
  mailbox_.clear();
  int64_t* nanoseconds = mailbox_.put(std::vector<int64_t>(2));
  float* confidence = mailbox_.put(std::vector<float>(rows));
  exchange.resize(2 * rows + requests.size());
  int32_t* tokens = mailbox_.put(exchange);
  int32_t* sampled = tokens + rows;
  int32_t* accepted = sampled + rows;

  std::vector<SamplingRow> sampling_rows;
  for (const Request& request : requests) {
    const int first_row = static_cast<int>(sampling_rows.size());
    for (int i = 0; i < rows_of(request); ++i) {
      const int position = request.sequence->length() + i;
      sampling_rows.push_back(
          sampling_row_for(request, position, first_row + i, tokens + first_row, i + 1));
      sampling_rows.back().logprob_count = request.scores;
    }
  }
  const SamplingRow* device_sampling_rows = mailbox_.put(sampling_rows);
  const PassGuard guard(runs);
  TargetPass pass = stage_target(runs, Rows::Tentative);
  DraftPass block = stage_block(requests, exchange, tokens);
  mailbox_.send();

  ForwardBatch& batch = pass.batch;
  batch.longest_slice = std::max(batch.longest_slice, options.longest + 1);
  if (block.drafts > 0) {
    block.sequences.longest = std::max(block.sequences.longest, options.longest);
    if (options.rated && drafter_->has_confidence()) block.confidence = confidence;
  }
  const bool scored = std::ranges::any_of(requests, &Request::scores);
  backend_->run({serial_, kCycle, scored, rows, batch.slice_count, batch.longest_slice,
                 pass.observed.has_value(), block.batch.slice_count, block.drafts,
                 block.sequences.longest, block.confidence != nullptr},
                [&] {
                  if (block.drafts > 0) {
                    backend_->read_clock(&nanoseconds[0]);
                    drafter_->propose(*backend_, block);
                    backend_->read_clock(&nanoseconds[1]);
                  }
                  run_target(pass, tokens, logits_.data());
                  backend_->sample(logits_.data(), rows, shape().vocabulary, device_sampling_rows,
                                   sampled);
                  if (scored) {
                    backend_->logprobs(logits_.data(), rows, shape().vocabulary,
                                       device_sampling_rows, sampled, scores_.data());
                  }
                  backend_->accept(batch, tokens, sampled, accepted);
                });
  // The verdicts do not depend on the drafter's cache, so the host reads them while that is filled.
  const auto observe = [&] {
    backend_->run({serial_, kObserve, rows, batch.slice_count, batch.longest_slice},
                  [&] { drafter_->extend_cache(*backend_, *pass.observed); });
  };
  const Fetched host(*backend_, nanoseconds, tokens + exchange.size(),
                     pass.observed ? observe : std::function<void()>());

  std::vector<Verdict> verdicts;
  const int32_t* row = host(tokens);
  const float* rating = host(confidence);
  for (const Request& request : requests) {
    const int count = host(accepted)[verdicts.size()];
    const int rated = block.confidence ? request.block_drafts : 0;
    verdicts.push_back(
        {.drafts = {row + 1, row + rows_of(request)},
         .tokens = {row + rows, row + rows + count + 1},
         .confidence = {rating, rating + rated},
         .block_seconds = 1e-9 * static_cast<double>(host(nanoseconds)[1] - host(nanoseconds)[0])});
    row += rows_of(request);
    rating += rated;
  }
  if (scored) fetch_scores(requests, rows, verdicts);
  return verdicts;
}

std::vector<Guess> Engine::guess(std::span<const Request> requests, int least_rows,
                                 const uint32_t* allowed, const int32_t* ids) {
  std::vector<Run> runs;
  std::vector<int32_t> inputs;
  std::vector<DraftSequence> draft_sequences;  // of one link, at the last row that is not filler
  for (const Request& request : requests) {
    const Sequence& sequence = *request.sequence;
    const int own = sequence.length() - sequence.computed();
    runs.push_back({request.sequence, std::max(own, least_rows)});
    inputs.insert(inputs.end(), sequence.tokens().end() - own, sequence.tokens().end());
    draft_sequences.push_back({static_cast<int32_t>(inputs.size()) - 1, 1});
    inputs.resize(inputs.size() + runs.back().rows - own);
  }
  const int rows = static_cast<int>(inputs.size());
  const int count = static_cast<int>(requests.size());

  mailbox_.clear();
  int32_t* sampled = mailbox_.put(std::vector<int32_t>(rows));
  Logprobs* scores = mailbox_.put(std::vector<Logprobs>(rows));
  const int32_t* tokens = mailbox_.put(inputs);
  std::vector<SamplingRow> sampling_rows(rows);
  for (int row = 0; row < rows; ++row) sampling_rows[row].slot = row;
  for (int i = 0; i < count; ++i) {
    const Sequence& sequence = *requests[i].sequence;
    const int own = sequence.length() - sequence.computed(), row = draft_sequences[i].first_draft;
    sampling_rows[row] =
        sampling_row_for(requests[i], sequence.length(), row, tokens + row + 1 - own, own);
    sampling_rows[row].allowed = allowed;
    sampling_rows[row].logprob_count = 1;
  }
  // sample() would key its noise by the wrong ids, so it only masks, penalizes and finds the best.
  const DraftSlots renumbered{mailbox_.put(sampling_rows), sampled};
  for (SamplingRow& params : sampling_rows)
    params.sampling.temperature = ids ? 0 : params.sampling.temperature;
  const SamplingRow* device_sampling_rows = mailbox_.put(sampling_rows);
  const DraftStep step{{count, 1, mailbox_.put(draft_sequences), nullptr}, 0};
  const PassGuard guard(runs);
  const TargetPass pass = stage_target(runs, Rows::Tentative);
  mailbox_.send();

  float* logits = logits_.data();
  const int columns = shape().vocabulary;
  backend_->run({serial_, kGuess, rows, count, pass.batch.longest_slice}, [&] {
    run_target(pass, tokens, logits);
    backend_->sample(logits, rows, columns, device_sampling_rows, sampled);
    backend_->logprobs(logits, rows, columns, device_sampling_rows, sampled, scores);
    if (!ids) return;
    backend_->drafting().sample_draft_step({logits, columns, ids, nullptr}, step, renumbered, {});
  });
  const Fetched host(*backend_, sampled, scores + rows);
  std::vector<Guess> guesses(count);
  for (int i = 0; i < count; ++i) {
    const int row = draft_sequences[i].first_draft;
    guesses[i] = {host(sampled)[row], std::exp(host(scores)[row].entries[0].logprob)};
  }
  return guesses;
}

void Engine::fetch_scores(std::span<const Request> requests, int rows,
                          std::span<Verdict> verdicts) {
  const auto* row =
      static_cast<const Logprobs*>(backend_->fetch(scores_.data(), rows * sizeof(Logprobs)));
  for (size_t r = 0; r < requests.size(); row += rows_of(requests[r++])) {
    for (size_t i = 0; requests[r].scores > 0 && i < verdicts[r].tokens.size(); ++i) {
      const Logprob* first = row[i].entries;
      auto& scores = verdicts[r].scores.emplace_back(first, first + requests[r].scores);
      std::erase_if(scores, [](const Logprob& score) { return score.token < 0; });
    }
  }
}

}  // namespace draftline
