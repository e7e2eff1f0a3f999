#include "speculate/block_proposer.h"

#include <cmath>
#include <utility>

namespace draftline {
namespace {

template <typename T>
std::vector<T> copy_to_host(Device& device, const T* address, size_t count) {
  const T* host = Readback(device, address, address + count)(address);
  return {host, host + count};
}

}  // namespace

BlockProposer::BlockProposer(Runner& runner, Loaded<DraftModel> drafter)
    : runner_(runner),
      backend_(runner.backend()),
      loaded_(std::move(drafter)),
      model_(*loaded_.model) {
  runner.attach(*this);
}

// The drafter also observes the rows of an n-gram match, which may outnumber its block's.
int BlockProposer::lookahead_of(const DraftModel& drafter) {
  return std::max(drafter.block_size(), kMaxDrafts + 1);
}

DraftOffer BlockProposer::offer(ProposerState&, const DraftQuery& query) {
  // Reading confidences before verifying would split the step's CUDA graph in two.
  return {.drafts = query.batch_size * model_.block_size() <= kMaxRows ? query.limit : 0,
          .has_confidence = !backend_.captures_graphs()};
}

void BlockProposer::propose_on_device(std::span<DraftJob> jobs, const ProposeOptions& options) {
  for (DraftJob& job : jobs) {
    job.request->graph_drafts = job.count;
    if (options.worth_another || options.logits) draft_to_host(job, options.logits);
  }
}

std::function<void()> BlockProposer::stage_drafts(std::span<const Request> requests,
                                                  int32_t* tokens, int longest) {
  std::vector<int32_t> anchors;
  for (const Request& request : requests) {
    if (request.graph_drafts > 0) anchors.push_back(request.sequence->tokens().back());
  }
  return
      [this, pass = stage(requests, anchors, tokens, longest)] { model_.propose(backend_, pass); };
}

// `anchors` has a token for each request with graph_drafts.
DraftPass BlockProposer::stage(std::span<const Request> requests,
                               const std::vector<int32_t>& anchors, int32_t* tokens, int longest) {
  std::vector<SequenceSlice> slices;
  std::vector<int32_t> inputs, select;
  std::vector<SamplingRow> sampling;
  std::vector<DraftSequence> spans;
  int first_row = 0;
  for (const Request& request : requests) {
    if (request.graph_drafts > 0) {
      spans.push_back({static_cast<int32_t>(sampling.size()), request.graph_drafts});
      longest = std::max(longest, request.graph_drafts);
      for (int j = 1; j <= request.graph_drafts; ++j) {
        const int position = request.sequence->computed() + j;
        select.push_back(static_cast<int32_t>(inputs.size()) + model_.first_row() + j - 1);
        sampling.push_back(request.sampling_row(position, first_row + j, tokens + first_row, 1));
        sampling.back().logprob_count = 1;  // for draft_to_host()
      }
      inputs.push_back(anchors[slices.size()]);
      inputs.insert(inputs.end(), model_.block_size() - 1, model_.mask_token());
      slices.push_back(request.sequence->stage_draft(model_.block_size()));
    }
    first_row += request.rows();
  }
  StagingBuffer& staging = runner_.staging();
  staging.add_to_key(longest);
  return {.batch = staging.put_batch(std::move(slices)),
          .inputs = staging.put(inputs),
          .drafts = static_cast<int>(sampling.size()),
          .select = staging.put(select),
          .sampling_rows = staging.put(sampling),
          .logits = runner_.logits(),
          .tokens = tokens,
          .sequences = {static_cast<int>(spans.size()), longest, staging.put(spans),
                        staging.put(anchors)}};
}

// Makes the request's graph_drafts now, in a pass of their own.
void BlockProposer::draft_to_host(DraftJob& job, std::vector<float>* logits) {
  Request& request = *job.request;
  const size_t count = job.count;
  runner_.begin(Runner::Pass::Draft);
  StagingBuffer& staging = runner_.staging();
  int32_t* tokens = staging.put(std::vector(1 + count, job.text.back()));
  DraftPass pass = stage({&request, 1}, {job.text.back()}, tokens, 0);
  pass.confidence = staging.put(std::vector<float>(count));
  staging.upload();
  model_.propose(backend_, pass);

  request.graph_drafts = 0;
  request.drafts = copy_to_host(backend_, tokens + 1, count);
  if (logits) *logits = copy_to_host(backend_, pass.logits, count * model_.logit_columns());
  if (model_.has_confidence()) job.confidence = copy_to_host(backend_, pass.confidence, count);
  if (logits || model_.has_confidence()) return;

  // Without a confidence head, the probability that the drafter gave its choice stands in.
  std::vector<int32_t> columns = request.drafts;
  for (int32_t& token : columns) token = model_.column_of(token);
  backend_.upload(tokens + 1, columns.data(), count * sizeof(int32_t));
  backend_.logprobs(pass.logits, job.count, model_.logit_columns(), pass.sampling_rows, tokens,
                    runner_.logprobs());
  for (const Logprobs& row : copy_to_host(backend_, runner_.logprobs(), count)) {
    job.confidence.push_back(std::exp(row.entries[0].logprob));
  }
}

}  // namespace draftline
