// Sampling and acceptance. Every filter keeps a best-first prefix of the tokens, so nothing is
// sorted: one kernel finds the lowest rank that survives, and the next draws from those above it.
// The only atomics are on integers, whose sums and maxima do not depend on the order.
#include "cuda/kernels.h"
#include "cuda/ptx.cuh"

namespace draftline::cuda {
namespace {

using Rank = unsigned long long;

constexpr int kFilterThreads = 1024;
constexpr int kDrawThreads = 256;
constexpr int kDrawTokens = 8 * kDrawThreads;  // per block
constexpr int kDigitBits = 11;
constexpr int kBuckets = 1 << kDigitBits;
constexpr float kWholeMass = 0x1p31F;

struct RowState {
  Rank floor;   // the lowest rank that passes top-k and top-p
  Rank winner;  // of the draw so far
  float best;   // logit
};

struct SampleArguments {
  float* logits;
  int vocabulary;
  const Draw* draws;
  RowState* states;
  uint32_t* seen;       // per row, one bit per token
  int32_t* shortlists;  // per row, room for every token
  int rows;
  int32_t* tokens;
};

// Calls visit(token, logit) across the block, with several loads in flight for each thread.
template <typename Visit>
__device__ __forceinline__ void for_each_token(const float* logits, int vocabulary, Visit visit) {
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < vocabulary; first += kBatch * kFilterThreads) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      batch[i] = logits[min(first + i * kFilterThreads, vocabulary - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kFilterThreads < vocabulary) visit(first + i * kFilterThreads, batch[i]);
    }
  }
}

__device__ void apply_penalty(float* logits, int vocabulary, const Draw& draw, uint32_t* seen) {
  for (int i = threadIdx.x; i < ceil_div(vocabulary, 32); i += kFilterThreads) seen[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < draw.history_length + draw.recent_length; i += kFilterThreads) {
    const int token =
        i < draw.history_length ? draw.history[i] : draw.recent[i - draw.history_length];
    const uint32_t bit = 1U << (token % 32);
    if (!(atomicOr(&seen[token / 32], bit) & bit)) {
      logits[token] = penalize(logits[token], draw.sampling.repetition_penalty);
    }
  }
}

// The rank at which the weights, taken best first, reach `wanted`; 0 if they never do. This
// thread's share of the ranks comes from each(visit). A radix selection, from the top digit down.
template <typename Each, typename Weigh>
__device__ Rank select_rank(Each each, Weigh weigh, uint32_t wanted) {
  __shared__ uint32_t histogram[kBuckets];
  __shared__ uint32_t warp_totals[kWarp];
  __shared__ struct {
    int digit;
    uint32_t wanted, weight;
  } crossing;
  static_assert(kBuckets == 2 * kFilterThreads);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int high = kBuckets - 1 - 2 * threadIdx.x;  // this thread's two buckets: high, high - 1

  Rank prefix = 0, known = 0;
  for (int top = 64; top > 0; top -= kDigitBits) {
    const int shift = max(top - kDigitBits, 0);
    __syncthreads();
    histogram[high] = histogram[high - 1] = 0;
    if (threadIdx.x == 0) crossing.digit = -1;
    __syncthreads();
    each([&](Rank rank) {
      if ((rank & known) == prefix) atomicAdd(&histogram[(rank >> shift) % kBuckets], weigh(rank));
    });
    __syncthreads();

    const uint32_t own = histogram[high] + histogram[high - 1];
    uint32_t through = own;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane >= distance) through += earlier;
    }
    if (lane == kWarp - 1) warp_totals[warp] = through;
    __syncthreads();
    uint32_t above = through - own + reduce_lanes(lane < warp ? warp_totals[lane] : 0, Sum{});
    for (int digit = high; digit >= high - 1; above += histogram[digit--]) {
      if (above < wanted && above + histogram[digit] >= wanted) {
        crossing = {digit, wanted - above, histogram[digit]};
      }
    }
    __syncthreads();

    if (crossing.digit < 0) return 0;
    prefix |= static_cast<Rank>(crossing.digit) << shift;
    known = ~Rank{0} << shift;
    wanted = crossing.wanted;
    if (wanted == crossing.weight) break;  // the whole bucket is in
  }
  return prefix;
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
  const Draw draw = a.draws[blockIdx.x];
  const Sampling& sampling = draw.sampling;
  float* logits = a.logits + size_t{blockIdx.x} * a.vocabulary;
  await_previous();

  for (int token = threadIdx.x; draw.allowed && token < a.vocabulary; token += kFilterThreads) {
    if (!(draw.allowed[token / 32] >> (token % 32) & 1)) logits[token] = NAN;
  }
  if (sampling.repetition_penalty != 1) {
    apply_penalty(logits, a.vocabulary, draw, a.seen + blockIdx.x * ceil_div(a.vocabulary, 32));
  }
  __syncthreads();

  RowState state{};
  if (sampling.temperature > 0) {
    Rank top = 0;
    for_each_token(logits, a.vocabulary,
                   [&](int token, float logit) { top = max(top, Rank{rank_of(logit, token)}); });
    state.best = score_of(reduce_block(top, rank_slots, Max{}));
    state.floor = find_floor(logits, a.vocabulary, sampling, state.best, top,
                             a.shortlists + size_t{blockIdx.x} * a.vocabulary);
  }
  if (threadIdx.x == 0) a.states[blockIdx.x] = state;
}

__global__ void __launch_bounds__(kDrawThreads) draw_kernel(SampleArguments a) {
  __shared__ Rank slots[kWarp];
  release_next();
  const Draw& draw = a.draws[blockIdx.y];
  const Sampling sampling = draw.sampling;
  const uint64_t key = noise_key(sampling.seed, draw.position);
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
    a.tokens[a.draws[row].slot] = token_of(a.states[row].winner);
  }
}

struct AcceptArguments {
  const Segment* segments;
  const int32_t* tokens;
  const int32_t* drawn;
  int32_t* accepted;
};

// One warp per segment.
__global__ void accept_kernel(AcceptArguments a) {
  release_next();
  const Segment segment = a.segments[blockIdx.x];
  await_previous();
  int first_miss = segment.rows - 1;
  for (int i = threadIdx.x; i < first_miss; i += kWarp) {
    if (a.tokens[segment.first_row + i + 1] != a.drawn[segment.first_row + i]) first_miss = i;
  }
  first_miss = __reduce_min_sync(kAllLanes, first_miss);
  if (threadIdx.x == 0) a.accepted[blockIdx.x] = first_miss;
}

}  // namespace

void sample(Stream& stream, float* logits, int rows, int vocabulary, const Draw* draws,
            int32_t* tokens) {
  const size_t state_bytes = rows * sizeof(RowState);
  const size_t seen_bytes = sizeof(uint32_t) * rows * ceil_div(vocabulary, 32);
  std::byte* scratch =
      stream.scratch(state_bytes + seen_bytes + sizeof(int32_t) * rows * vocabulary);
  const SampleArguments arguments{logits,
                                  vocabulary,
                                  draws,
                                  reinterpret_cast<RowState*>(scratch),
                                  reinterpret_cast<uint32_t*>(scratch + state_bytes),
                                  reinterpret_cast<int32_t*>(scratch + state_bytes + seen_bytes),
                                  rows,
                                  tokens};
  stream.launch(filter_kernel, {dim3(rows), kFilterThreads}, arguments);
  stream.launch(draw_kernel, {dim3(ceil_div(vocabulary, kDrawTokens), rows), kDrawThreads},
                arguments);
  stream.launch(deliver_kernel, {dim3(1), kMaxLogitRows}, arguments);
}

void accept(Stream& stream, const Step& step, const int32_t* tokens, const int32_t* drawn,
            int32_t* accepted) {
  stream.launch(accept_kernel, {dim3(step.segment_count), kWarp},
                {step.segments, tokens, drawn, accepted});
}

}  // namespace draftline::cuda
