// The log-softmax of the sampled token and of the likeliest ones. A block takes a row.
#include "cuda/common/radix_select.cuh"
#include "cuda/sampling/sampling.h"

namespace draftline::cuda {
namespace {

constexpr int kThreads = 1024;

struct LogprobArguments {
  const float* logits;
  int vocabulary;
  const SamplingRow* sampling_rows;
  const int32_t* tokens;
  Logprobs* out;
};

// Calls visit(token, logit) for every `stride`th token from `first`, with 8 loads in flight.
template <typename Visit>
__device__ __forceinline__ void for_each_token(const float* logits, int vocabulary, int first,
                                               int stride, Visit visit) {
  constexpr int kBatch = 8;
  for (; first < vocabulary; first += kBatch * stride) {
    float loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) loaded[i] = logits[min(first + i * stride, vocabulary - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * stride < vocabulary) visit(first + i * stride, loaded[i]);
    }
  }
}

__global__ void __launch_bounds__(kThreads) logprobs_kernel(LogprobArguments a) {
  __shared__ Rank rank_slots[2][kWarp];
  __shared__ float sum_slots[kWarp];
  griddepcontrol_launch_dependents();
  const SamplingRow& params = a.sampling_rows[blockIdx.x];
  const int wanted = params.logprob_count, slot = params.slot;
  const float* logits = a.logits + size_t{blockIdx.x} * a.vocabulary;
  Logprob* entries = a.out[blockIdx.x].entries;
  griddepcontrol_wait();
  if (wanted == 0) return;
  const int32_t sampled = a.tokens[slot];
  if (sampled == kNoToken) {
    if (threadIdx.x < wanted) entries[threadIdx.x] = {kNoToken, 0};
    return;
  }

  const auto best_below = [&](Rank ceiling, int first, int stride) {
    Rank best = 0;
    for_each_token(logits, a.vocabulary, first, stride, [&](int token, float logit) {
      const Rank rank = rank_of(logit, token);
      if (rank < ceiling) best = max(best, rank);
    });
    return best;
  };
  Rank own = best_below(~Rank{0}, threadIdx.x, kThreads);
  Rank rank = block_reduce(own, rank_slots[1], Max{});
  const float best = score_of(rank);
  float sum = 0;
  for_each_token(logits, a.vocabulary, threadIdx.x, kThreads, [&](int, float logit) {
    if (!isnan(logit)) sum += expf(tempered(logit, best, 1));  // masked tokens are NaN
  });
  const float log_total = logf(block_reduce(sum, sum_slots, Sum{}));
  const auto write = [&](int entry, int32_t token, float logit) {
    if (threadIdx.x != 0) return;
    // Masked tokens end the list of the likeliest. A scored token's NaN must reach the caller.
    entries[entry] = entry > 0 && isnan(logit)
                         ? Logprob{kNoToken, 0}
                         : Logprob{token, tempered(logit, best, 1) - log_total};
  };

  write(0, sampled, logits[sampled]);
  for (int entry = 1; entry < wanted; ++entry) {
    if (entry > 1) {
      // Only the thread that held the previous entry needs a new best, and its warp finds it.
      const unsigned holder = static_cast<unsigned>(token_of(rank)) % kThreads;
      if (threadIdx.x / kWarp == holder / kWarp) {
        const int first = holder + threadIdx.x % kWarp * kThreads;
        const Rank next = warp_reduce(best_below(rank, first, kWarp * kThreads), Max{});
        if (threadIdx.x == holder) own = next;
      }
      rank = block_reduce(own, rank_slots[entry % 2], Max{});
    }
    write(entry, token_of(rank), score_of(rank));
  }
}

}  // namespace

void logprobs(Stream& stream, const float* logits, int rows, int vocabulary,
              const SamplingRow* sampling_rows, const int32_t* tokens, Logprobs* out) {
  stream.launch(logprobs_kernel, {dim3(rows), kThreads},
                {logits, vocabulary, sampling_rows, tokens, out});
}

}  // namespace draftline::cuda
