// Sampling, scoring and acceptance. Every filter keeps a best-first prefix of the tokens, so
// nothing is sorted: one kernel finds the lowest rank that survives, and the next draws from those
// above it. The only atomics are on integers, whose sums and maxima do not depend on the order.
#include "cuda/common/ptx.cuh"
#include "cuda/common/selection.cuh"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kFilterThreads = kSelectThreads;
constexpr int kDrawThreads = 256;
constexpr int kDrawTokens = 8 * kDrawThreads;  // per block
constexpr float kWholeMass = 0x1p31F;

struct RowState {
  Rank floor;   // the lowest rank that passes top-k and top-p
  Rank winner;  // of the draw so far
  float best;   // logit
};

struct SampleArguments {
  float* logits;
  int vocabulary;
  const SamplingRow* sampling_rows;
  RowState* states;
  // Per row, room for every token: first for the penalties' counts, and then for a shortlist.
  int32_t* lists;
  int rows;
  int32_t* tokens;
};

// Calls visit(token, logit) across the block, with several loads in flight for each thread.
template <typename Visit>
__device__ __forceinline__ void for_each_token(const float* logits, int vocabulary, Visit visit) {
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < vocabulary; first += kBatch * kFilterThreads) {
    float loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      loaded[i] = logits[min(first + i * kFilterThreads, vocabulary - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kFilterThreads < vocabulary) visit(first + i * kFilterThreads, loaded[i]);
    }
  }
}

__device__ void apply_penalties(float* logits, const SamplingRow& params, int32_t* counts) {
  constexpr int32_t kDone = -1;
  const int own = threadIdx.x;
  for (int i = own; i < params.penalized_count(); i += kFilterThreads)
    counts[params.penalized(i).token] = 0;
  __syncthreads();
  for (int i = own; i < params.penalized_count(); i += kFilterThreads) {
    if (const TokenCount seen = params.penalized(i); seen.in_reply > 0)
      atomicAdd(&counts[seen.token], seen.in_reply);
  }
  __syncthreads();
  // Of the threads that meet a token, one gets its count.
  for (int i = own; i < params.penalized_count(); i += kFilterThreads) {
    const int token = params.penalized(i).token;
    const int32_t count = atomicExch(&counts[token], kDone);
    if (count != kDone) logits[token] = penalize(logits[token], params.sampling, count);
  }
}

// Finds the lowest rank that top-k and top-p keep. A cheap bound first shortlists the few tokens
// that could matter, so that the selections need not read the whole row again and again.
__device__ Rank find_floor(const float* logits, int vocabulary, const Sampling& sampling,
                           float best, Rank thread_best, int32_t* shortlist) {
  __shared__ int listed;
  __shared__ Rank slots[kWarp];
  const bool by_count = sampling.top_k > 0 && sampling.top_k < vocabulary;
  if (!by_count && sampling.top_p >= 1) return 0;
  const auto one = [](Rank) { return 1U; };
  // In fixed point, since the order of the shortlist varies from run to run.
  const auto likelihood = [&](float logit) -> Rank {
    return isnan(logit)
               ? 0
               : __float2ull_rn(0x1p40F * expf(tempered(logit, best, sampling.temperature)));
  };

  Rank total = 0, least_rank = 0, least_likelihood = 0;
  if (threadIdx.x == 0) listed = 0;
  if (by_count) {
    // The kth best of the threads' own best tokens is no better than the kth best token.
    least_rank = select_rank([&](auto visit) { visit(thread_best); }, one, sampling.top_k);
  } else {
    // All the tokens below this bound together hold under half of what top-p discards.
    for_each_token(logits, vocabulary, [&](int, float logit) { total += likelihood(logit); });
    total = reduce_block(total, slots, Sum{});
    least_likelihood = static_cast<Rank>((1 - sampling.top_p) * total / (2 * vocabulary));
  }
  for_each_token(logits, vocabulary, [&](int token, float logit) {
    if (by_count ? rank_of(logit, token) >= least_rank : likelihood(logit) >= least_likelihood) {
      shortlist[atomicAdd(&listed, 1)] = token;
    }
  });
  __syncthreads();

  Rank floor = 0;
  const auto each_kept = [&](auto visit) {
    for (int i = threadIdx.x; i < listed; i += kFilterThreads) {
      const Rank rank = rank_of(logits[shortlist[i]], shortlist[i]);
      if (rank >= floor) visit(rank);
    }
  };
  if (by_count) {
    floor = max(least_rank, select_rank(each_kept, one, sampling.top_k));
    if (sampling.top_p >= 1) return floor;
    each_kept([&](Rank rank) { total += likelihood(score_of(rank)); });
    total = reduce_block(total, slots, Sum{});
  }
  const float to_mass = kWholeMass / static_cast<float>(total);
  const auto mass = [&](Rank rank) {
    return __float2uint_rn(likelihood(score_of(rank)) * to_mass);
  };
  return max(floor, select_rank(each_kept, mass, __float2uint_ru(sampling.top_p * kWholeMass)));
}

__global__ void __launch_bounds__(kFilterThreads, 2) filter_kernel(SampleArguments a) {
  __shared__ Rank rank_slots[kWarp];
  release_next();
  const SamplingRow params = a.sampling_rows[blockIdx.x];
  const Sampling& sampling = params.sampling;
  float* logits = a.logits + size_t{blockIdx.x} * a.vocabulary;
  await_previous();

  for (int token = threadIdx.x; params.allowed && token < a.vocabulary; token += kFilterThreads) {
    if (!(params.allowed[token / 32] >> (token % 32) & 1)) logits[token] = NAN;
  }
  if (sampling.penalizes()) {
    apply_penalties(logits, params, a.lists + size_t{blockIdx.x} * a.vocabulary);
  }
  __syncthreads();

  RowState state{};
  if (sampling.temperature > 0) {
    Rank top = 0;
    for_each_token(logits, a.vocabulary,
                   [&](int token, float logit) { top = max(top, Rank{rank_of(logit, token)}); });
    state.best = score_of(reduce_block(top, rank_slots, Max{}));
    state.floor = find_floor(logits, a.vocabulary, sampling, state.best, top,
                             a.lists + size_t{blockIdx.x} * a.vocabulary);
  }
  if (threadIdx.x == 0) a.states[blockIdx.x] = state;
}

__global__ void __launch_bounds__(kDrawThreads) draw_kernel(SampleArguments a) {
  __shared__ Rank slots[kWarp];
  release_next();
  const SamplingRow& params = a.sampling_rows[blockIdx.y];
  const Sampling sampling = params.sampling;
  const uint64_t key = noise_key(sampling.seed, params.position);
  const float least = logf(sampling.min_p);
  const float* logits = a.logits + size_t{blockIdx.y} * a.vocabulary;
  await_previous();

  RowState& state = a.states[blockIdx.y];
  const Rank floor = state.floor;
  const float best = state.best;
  Rank winner = 0;
#pragma unroll
  for (int i = 0; i < kDrawTokens; i += kDrawThreads) {
    const int token = min(blockIdx.x * kDrawTokens + i + threadIdx.x, a.vocabulary - 1);
    Rank rank = rank_of(logits[token], token);
    if (sampling.temperature > 0) {
      const float score = tempered(logits[token], best, sampling.temperature);
      rank = rank < floor || score < least ? 0
                                           : rank_of(score + gumbel(noise_bits(key, token)), token);
    }
    winner = max(winner, rank);
  }
  winner = reduce_block(winner, slots, Max{});
  if (threadIdx.x == 0) atomicMax(&state.winner, winner);
}

__global__ void deliver_kernel(SampleArguments a) {
  release_next();
  await_previous();
  for (int row = threadIdx.x; row < a.rows; row += blockDim.x) {
    a.tokens[a.sampling_rows[row].slot] = token_of(a.states[row].winner);
  }
}

struct ScoreArguments {
  const float* logits;
  int vocabulary;
  const SamplingRow* sampling_rows;
  const int32_t* tokens;
  Logprobs* out;
};

// One block per row. Few alternatives are asked for, so each takes a pass of its own.
__global__ void __launch_bounds__(kFilterThreads) score_kernel(ScoreArguments a) {
  __shared__ Rank rank_slots[kWarp];
  __shared__ float sum_slots[kWarp];
  release_next();
  const int wanted = a.sampling_rows[blockIdx.x].logprob_count,
            slot = a.sampling_rows[blockIdx.x].slot;
  const float* logits = a.logits + size_t{blockIdx.x} * a.vocabulary;
  await_previous();
  if (wanted == 0) return;

  const auto best_below = [&](Rank ceiling) {
    Rank top = 0;
    for_each_token(logits, a.vocabulary, [&](int token, float logit) {
      const Rank rank = rank_of(logit, token);
      if (rank < ceiling) top = max(top, rank);
    });
    __syncthreads();  // the last call's slots have been read
    return reduce_block(top, rank_slots, Max{});
  };
  Rank rank = best_below(~Rank{0});
  const float best = score_of(rank);
  float sum = 0;
  for_each_token(logits, a.vocabulary, [&](int, float logit) {
    if (!isnan(logit)) sum += expf(tempered(logit, best, 1));
  });
  const float log_total = logf(reduce_block(sum, sum_slots, Sum{}));
  const auto write = [&](int entry, int32_t token) {
    if (threadIdx.x != 0) return;
    a.out[blockIdx.x].entries[entry] = {
        token, token < 0 ? 0.0F : tempered(logits[token], best, 1) - log_total};
  };

  write(0, a.tokens[slot]);
  for (int entry = 1; entry < wanted; ++entry) {
    if (entry > 1) rank = best_below(rank);
    write(entry, isnan(score_of(rank)) ? -1 : token_of(rank));
  }
}

struct AcceptArguments {
  const SequenceSlice* slices;
  const int32_t* tokens;
  const int32_t* sampled;
  int32_t* accepted;
};

// One warp per segment.
__global__ void accept_kernel(AcceptArguments a) {
  release_next();
  const SequenceSlice slice = a.slices[blockIdx.x];
  await_previous();
  int first_miss = slice.rows - 1;
  for (int i = threadIdx.x; i < first_miss; i += kWarp) {
    if (a.tokens[slice.first_row + i + 1] != a.sampled[slice.first_row + i]) first_miss = i;
  }
  first_miss = __reduce_min_sync(kAllLanes, first_miss);
  if (threadIdx.x == 0) a.accepted[blockIdx.x] = first_miss;
}

}  // namespace

void sample(Stream& stream, float* logits, int rows, int vocabulary,
            const SamplingRow* sampling_rows, int32_t* tokens) {
  // Sized for the most rows at once, since scratch that grows discards the recorded graphs.
  constexpr size_t kStateBytes = kMaxLogitRows * sizeof(RowState);
  std::byte* scratch = stream.scratch(kStateBytes + sizeof(int32_t) * kMaxLogitRows * vocabulary);
  const SampleArguments arguments{logits,
                                  vocabulary,
                                  sampling_rows,
                                  reinterpret_cast<RowState*>(scratch),
                                  reinterpret_cast<int32_t*>(scratch + kStateBytes),
                                  rows,
                                  tokens};
  stream.launch(filter_kernel, {dim3(rows), kFilterThreads}, arguments);
  stream.launch(draw_kernel, {dim3(ceil_div(vocabulary, kDrawTokens), rows), kDrawThreads},
                arguments);
  stream.launch(deliver_kernel, {dim3(1), kMaxLogitRows}, arguments);
}

void logprobs(Stream& stream, const float* logits, int rows, int vocabulary,
              const SamplingRow* sampling_rows, const int32_t* tokens, Logprobs* out) {
  stream.launch(score_kernel, {dim3(rows), kFilterThreads},
                {logits, vocabulary, sampling_rows, tokens, out});
}

void accept(Stream& stream, const ForwardBatch& batch, const int32_t* tokens,
            const int32_t* sampled, int32_t* accepted) {
  stream.launch(accept_kernel, {dim3(batch.slice_count), kWarp},
                {batch.slices, tokens, sampled, accepted});
}

}  // namespace draftline::cuda
