// Runner::verify: the device's part of a speculative step.
#include <algorithm>
#include <utility>

#include "runner/runner.h"

namespace draftline {
namespace {

bool overrides_drafter(const Request& request) {
  return request.graph_drafts > 0 && !request.drafts.empty();
}

// Whether its logprobs need the logits as they were before sample() changed them in place.
bool needs_raw_logits(const Request& request) {
  return request.logprob_count > 0 && request.logprobs_mode == LogprobsMode::Raw &&
         (request.sampling.penalizes() || !request.bias.empty() || !request.masks.empty());
}

std::vector<Chunk> chunks_of(std::span<const Request> requests) {
  std::vector<Chunk> chunks;
  for (const Request& request : requests) chunks.push_back({request.sequence, request.rows()});
  return chunks;
}

}  // namespace

// A step has four phases: propose, forward, sample and observe. The first three are one CUDA graph,
// unless the host has to copy something between them. Then each is a graph of its own.
class Runner::Verification {
 public:
  Verification(Runner& runner, std::span<const Request> requests)
      : runner_(runner),
        backend_(runner.backend_),
        staging_(runner.staging_),
        requests_(requests),
        chunks_(chunks_of(requests)),
        guard_(chunks_) {}
  Verification(const Verification&) = delete;
  Verification& operator=(const Verification&) = delete;
  ~Verification() {
    if (runner_.paused_ == this) runner_.paused_ = nullptr;
  }

  std::vector<VerifyResult> run(int longest, const FillMasks& fill_masks) {
    stage(longest);
    if (mask_words_ > 0 || raw_rows_ || std::ranges::any_of(requests_, overrides_drafter)) {
      run_in_phases(fill_masks);
    } else {
      runner_.launch([&] {
        if (draft_) propose();
        forward();
        sample();
      });
    }
    return fetch_results();
  }

  // Another thread is starting a pass while this step waits for its masks. That will overwrite the
  // hidden states, the staged inputs and the logits, so the first are used now and the rest saved.
  void save() {
    if (observes_) observe();
    Buffer<std::byte> saved(backend_, logit_bytes() + staged_bytes_);
    backend_.copy(saved.data(), runner_.logits(), logit_bytes());
    backend_.copy(saved.data() + logit_bytes(), staging_.data(), staged_bytes_);
    saved_ = std::move(saved);
  }

 private:
  // Negative, so that a phase's key is no other graph's.
  enum class Phase { Propose = -1, Forward = -2, Sample = -3, Observe = -4 };

  int vocabulary() const { return runner_.shape().vocabulary; }
  size_t logit_bytes() const { return sizeof(float) * rows_ * vocabulary(); }

  void stage(int longest) {
    std::vector<int32_t> ids;
    for (const Request& request : requests_) {
      ids.push_back(request.sequence->tokens().back());
      ids.insert(ids.end(), request.drafts.begin(), request.drafts.end());
      ids.resize(rows_ += request.rows());
    }
    if (rows_ > kMaxLogitRows)
      fail(Fault::Argument, "a step holds at most ", kMaxLogitRows, " rows");

    // These four are neighbours, so that one copy brings them back.
    runner_.begin(Pass::Verify);
    clock_ = staging_.put(std::vector<int64_t>(2));
    tokens_ = staging_.put(ids);
    sampled_ = staging_.put(std::vector<int32_t>(rows_));
    accepted_ = staging_.put(std::vector<int32_t>(requests_.size()));

    stage_sampling();
    staged_ = runner_.stage(chunks_, RowKind::Speculative, longest + 1);
    observes_ = staged_.draft_batch.has_value();
    if (observes_)
      observe_ = runner_.drafter_->stage_observe(chunks_, tokens_, *staged_.draft_batch);
    target_key_ = staging_.key();

    scored_ = std::ranges::any_of(requests_, &Request::logprob_count);
    staging_.add_to_key(scored_);
    if (std::ranges::any_of(requests_, &Request::graph_drafts)) {
      draft_ = runner_.drafter_->stage_drafts(requests_, tokens_, longest);
    }
    staged_bytes_ = staging_.size();
  }

  void stage_sampling() {
    const bool raw = std::ranges::any_of(requests_, needs_raw_logits);
    if (raw && !runner_.raw_logits_.data()) {
      runner_.raw_logits_ = Buffer<float>(backend_, size_t{kMaxLogitRows} * vocabulary());
    }
    const size_t words = mask_words(vocabulary());
    std::vector<SamplingRow> sampling, raw_sampling;
    for (const Request& request : requests_) {
      const int first = static_cast<int>(sampling.size());
      for (int i = 0; i < request.rows(); ++i) {
        SamplingRow row =
            request.sampling_row(request.sequence->length() + i, first + i, tokens_ + first, i + 1);
        if (i * words < request.masks.size()) {
          row.allowed = runner_.masks_.data() + mask_words_;
          mask_words_ += words;
        }
        const int from_raw = needs_raw_logits(request) ? request.logprob_count : 0;
        row.logprob_count = request.logprob_count - from_raw;
        row.keep_filtered = row.logprob_count > 0 && request.logprobs_mode == LogprobsMode::Sampled;
        sampling.push_back(row);
        if (raw) raw_sampling.push_back({.slot = row.slot, .logprob_count = from_raw});
      }
    }
    sampling_rows_ = staging_.put(sampling);
    staging_.add_to_key(raw);
    if (raw) raw_rows_ = staging_.put(raw_sampling);
  }

  void propose() const {
    backend_.read_clock(&clock_[0]);
    draft_();
    backend_.read_clock(&clock_[1]);
  }

  void forward() const { runner_.forward(staged_, tokens_, runner_.logits()); }

  void sample() const {
    const auto score = [&](const float* logits, const SamplingRow* rows) {
      backend_.logprobs(logits, rows_, vocabulary(), rows, sampled_, runner_.logprobs());
    };
    backend_.sample(runner_.logits(), rows_, vocabulary(), sampling_rows_, sampled_);
    if (scored_) score(runner_.logits(), sampling_rows_);
    if (raw_rows_) score(runner_.raw_logits_.data(), raw_rows_);
    backend_.accept(staged_.batch, tokens_, sampled_, accepted_);
  }

  void observe() {
    if (observe_) launch(Phase::Observe, target_key_, observe_);
    runner_.drafter_->after_pass(chunks_);
    observes_ = false;
  }

  void launch(Phase phase, GraphKey key, const std::function<void()>& ops) const {
    key.push_back(static_cast<int>(phase));
    backend_.run(key, ops);
  }

  void run_in_phases(const FillMasks& fill_masks) {
    staging_.upload();
    if (draft_) {
      launch(Phase::Propose, staging_.key(), [&] { propose(); });
      override_drafts();
    }
    const auto launch_forward = [&] { launch(Phase::Forward, target_key_, [&] { forward(); }); };
    if (mask_words_ > 0 && fill_masks) {
      pause(fill_masks, fetch_drafts(launch_forward));
    } else {
      launch_forward();
    }
    upload_masks();
    if (raw_rows_) backend_.copy(runner_.raw_logits_.data(), runner_.logits(), logit_bytes());
    GraphKey sample_key = target_key_;
    sample_key.push_back(scored_ ? 1 : 0);
    launch(Phase::Sample, std::move(sample_key), [&] { sample(); });
  }

  void override_drafts() const {
    int32_t* anchor = tokens_;
    for (const Request& request : requests_) {
      if (overrides_drafter(request)) {
        backend_.upload(anchor + 1, request.drafts.data(), request.drafts.size() * sizeof(int32_t));
      }
      anchor += request.rows();
    }
  }

  // Each request's drafts. It waits for the drafter, if that runs, and not for `meanwhile`.
  std::vector<std::vector<int32_t>> fetch_drafts(const std::function<void()>& meanwhile) const {
    std::vector<std::vector<int32_t>> drafts;
    if (!draft_) {
      meanwhile();
      for (const Request& request : requests_) drafts.push_back(request.drafts);
      return drafts;
    }
    const int32_t* anchor = Readback(backend_, tokens_, tokens_ + rows_, meanwhile)(tokens_);
    for (const Request& request : requests_) {
      drafts.emplace_back(anchor + 1, anchor + request.rows());
      anchor += request.rows();
    }
    return drafts;
  }

  void pause(const FillMasks& fill_masks, const std::vector<std::vector<int32_t>>& drafts) {
    runner_.paused_ = this;
    fill_masks(drafts);
    if (runner_.paused_ == this) {
      runner_.paused_ = nullptr;
      return;
    }
    runner_.save_paused();  // a third step may be waiting by now
    backend_.copy(runner_.logits(), saved_.data(), logit_bytes());
    backend_.copy(staging_.data(), saved_.data() + logit_bytes(), staged_bytes_);
  }

  void upload_masks() const {
    if (mask_words_ == 0) return;
    std::vector<uint32_t>& all = runner_.host_masks_;
    all.clear();
    for (const Request& request : requests_)
      all.insert(all.end(), request.masks.begin(), request.masks.end());
    backend_.upload(runner_.masks_.data(), all.data(), mask_words_ * sizeof(uint32_t));
  }

  std::vector<VerifyResult> fetch_results() {
    // The results do not depend on the draft cache, so the host reads them while that is extended.
    const Readback host(backend_, clock_, accepted_ + requests_.size(),
                        observes_ ? [this] { observe(); } : std::function<void()>());
    std::vector<VerifyResult> results;
    const double draft_seconds = 1e-9 * static_cast<double>(host(clock_)[1] - host(clock_)[0]);
    const int32_t *input = host(tokens_), *output = host(sampled_), *count = host(accepted_);
    for (const Request& request : requests_) {
      results.push_back({.drafts = {input + 1, input + request.rows()},
                         .tokens = {output, output + *count++ + 1},
                         .draft_seconds = draft_seconds});
      input += request.rows(), output += request.rows();
    }
    if (!scored_) return results;

    const Logprobs* row = runner_.fetch_logprobs(rows_).data();
    for (size_t r = 0; r < requests_.size(); row += requests_[r++].rows()) {
      const int entries = requests_[r].logprob_count;
      for (size_t i = 0; entries > 0 && i < results[r].tokens.size(); ++i) {
        results[r].logprobs.push_back(used_entries(row[i], entries));
      }
    }
    return results;
  }

  Runner& runner_;
  Backend& backend_;
  StagingBuffer& staging_;
  std::span<const Request> requests_;
  std::vector<Chunk> chunks_;
  PassGuard guard_;
  int rows_ = 0;
  size_t mask_words_ = 0;  // in all the masked rows
  bool scored_ = false;
  bool observes_ = false;  // whether the draft caches are yet to be extended

  // Staged arrays.
  int64_t* clock_ = nullptr;  // before and after drafting
  int32_t* tokens_ = nullptr;
  int32_t* sampled_ = nullptr;
  int32_t* accepted_ = nullptr;
  const SamplingRow* sampling_rows_ = nullptr;
  const SamplingRow* raw_rows_ = nullptr;  // for the logprobs of raw_logits_; null if none
  StagedRows staged_{};
  size_t staged_bytes_ = 0;

  GraphKey target_key_;  // covers all but scored_ and the drafter's inputs
  std::function<void()> draft_, observe_;
  Buffer<std::byte> saved_;  // the logits, then the staged bytes
};

std::vector<VerifyResult> Runner::verify(std::span<const Request> requests, int longest,
                                         const FillMasks& fill_masks) {
  return Verification(*this, requests).run(longest, fill_masks);
}

void Runner::save_paused() {
  if (paused_) paused_->save();
  paused_ = nullptr;
}

}  // namespace draftline
