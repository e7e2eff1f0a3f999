// Keyed Gumbel-max sampling with penalties, top-k, top-p and min-p, without sorting.
//
// A row is cut into chunks of 2,048 tokens, so that every pass over it uses the whole GPU:
//   1. prepare_kernel applies the bias, penalties and mask, and finds each chunk's best logit.
//   2. draw_kernel finds each chunk's winner as if there were no top-k or top-p, and adds the chunk
//      to a histogram of the row's logits.
//   3. finish_kernel, one block per row, finds the cutoff: the lowest rank that top-k and top-p
//      keep. The histogram narrows that down to one bin. A chunk whose winner is below the cutoff
//      is drawn again.
// Probabilities are summed in fixed point. All atomics are on integers, so their order is harmless.
#include "cuda/common/radix_select.cuh"
#include "cuda/sampling/sampling.h"

namespace draftline::cuda {
namespace {

constexpr int kChunkThreads = 512;
constexpr int kThreadTokens = 4;
constexpr int kChunkTokens = kThreadTokens * kChunkThreads;
// The bins cover 32 nats below the best tempered logit. Gumbel noise spans less than 26, so a token
// beyond them cannot be drawn, and its probability rounds to zero.
constexpr int kBins = 2 * kSelectThreads, kBinsPerNat = 64;
constexpr float kWholeMass = 0x1p31F;
constexpr Rank kNotFinite = ~Rank{0};  // above every rank, so that a maximum keeps it

using Mass = unsigned long long;  // a probability relative to the best token's, in units of 2^-40

struct Chunk {
  Rank best;    // by logit; kNotFinite if a logit was NaN or +infinity
  Rank winner;  // by tempered logit plus noise; 0 if min-p keeps none of the chunk
};

struct SampleArguments {
  float* logits;
  int vocabulary;
  const SamplingRow* sampling_rows;
  int chunk_count;
  Chunk* chunks;        // [row][chunk_count]
  Mass* histograms;     // [row][kBins]: token counts under top-k, otherwise masses
  int32_t* shortlists;  // [row][vocabulary]
  int32_t* tokens;
  int32_t fallback;
};

// One row's logits and sampling settings.
struct SampledRow {
  __device__ __forceinline__ SampledRow(const SampleArguments& a, int row)
      : sampling(a.sampling_rows[row].sampling),
        logits(a.logits + static_cast<size_t>(row) * a.vocabulary),
        vocabulary(a.vocabulary),
        chunks(a.chunks + row * a.chunk_count),
        histogram(a.histograms + row * kBins),
        key(noise_key(sampling.seed, a.sampling_rows[row].position)),
        min_score(logf(sampling.min_p)) {}

  __device__ __forceinline__ bool has_top_k() const {
    return sampling.top_k > 0 && sampling.top_k < vocabulary;
  }
  __device__ __forceinline__ bool has_cutoff() const {
    return sampling.temperature > 0 && (has_top_k() || sampling.top_p < 1);
  }

  // Called by the whole block after prepare_kernel. Returns whether the row can be sampled.
  __device__ __forceinline__ bool find_best(int chunk_count) {
    __shared__ Rank slots[kWarp];
    for (int i = threadIdx.x; i < chunk_count; i += blockDim.x) best = max(best, chunks[i].best);
    best = block_reduce(best, slots, Max{});
    return best != kNotFinite && score_of(best) > -INFINITY;
  }

  // A masked token's logit is NaN, and so are those past the vocabulary.
  __device__ __forceinline__ float logit(int token) const {
    return token < vocabulary ? logits[token] : NAN;
  }
  __device__ __forceinline__ float score(float logit) const {
    return tempered(logit, score_of(best), sampling.temperature);
  }
  __device__ __forceinline__ Mass mass(float logit) const {
    return __float2ull_rn(0x1p40F * expf(score(logit)));
  }
  // kBins for NaN and for a token beyond the histogram.
  __device__ __forceinline__ int bin(float logit) const {
    return static_cast<int>(fminf(-score(logit) * kBinsPerNat, kBins));
  }
  // The logit at the top of a bin, moved by more than any rounding error in `direction`, 1 or -1.
  __device__ __forceinline__ float logit_at(int bin, float direction) const {
    const float top = score_of(best), drop = bin * (sampling.temperature / kBinsPerNat);
    const float logit = top - drop + direction * 0x1p-20F * (fabsf(top) + fabsf(drop));
    return isnan(logit) ? direction * INFINITY : logit;
  }
  // The token's rank in the draw, or 0 if it is masked or min-p drops it.
  __device__ __forceinline__ Rank noisy_rank(float logit, int token) const {
    const float own = score(logit);
    return own >= min_score ? rank_of(own + gumbel(noise_bits(key, token)), token) : 0;
  }

  Sampling sampling;
  float* logits;
  int vocabulary;
  Chunk* chunks;
  Mass* histogram;
  uint64_t key;
  float min_score;
  Rank best = 0;
};

__device__ __forceinline__ int chunk_token(int i) {
  return blockIdx.x * kChunkTokens + i * kChunkThreads + threadIdx.x;
}

__global__ void __launch_bounds__(kChunkThreads) prepare_kernel(SampleArguments a) {
  __shared__ Rank slots[kWarp];
  __shared__ int32_t seen[kChunkTokens];  // kSeen plus the token's count in the reply, or 0
  __shared__ float biases[kChunkTokens];
  constexpr int32_t kSeen = 1 << 30;
  griddepcontrol_launch_dependents();
  const SamplingRow params = a.sampling_rows[blockIdx.y];
  const SampledRow row(a, blockIdx.y);
  const bool penalizes = row.sampling.penalizes();
  griddepcontrol_wait();

  float logits[kThreadTokens];
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) logits[i] = row.logit(chunk_token(i));
  if (row.has_cutoff()) {
    for (int bin = blockIdx.x * kChunkThreads + threadIdx.x; bin < kBins;
         bin += gridDim.x * kChunkThreads) {
      row.histogram[bin] = 0;
    }
  }
  if (penalizes) {
    for (int i = threadIdx.x; i < kChunkTokens; i += kChunkThreads) seen[i] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < params.penalized_count(); i += kChunkThreads) {
      const TokenCount count = params.penalized(i);
      const unsigned index = count.token - blockIdx.x * kChunkTokens;
      if (index >= kChunkTokens) continue;
      atomicOr(&seen[index], kSeen);
      atomicAdd(&seen[index], count.in_reply);
    }
    __syncthreads();
  }

  const bool biased = params.bias_length > 0;
  if (biased) {
    for (int i = threadIdx.x; i < kChunkTokens; i += kChunkThreads) biases[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < params.bias_length; i += kChunkThreads) {
      const TokenBias entry = params.bias[i];
      const unsigned index = entry.token - blockIdx.x * kChunkTokens;
      if (index < kChunkTokens) biases[index] = entry.bias;
    }
    __syncthreads();
  }

  Rank best = 0;
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    const int token = chunk_token(i);
    if (token >= a.vocabulary) break;
    float logit = logits[i];
    if (!(logit < INFINITY)) best = kNotFinite;
    if (biased && biases[token % kChunkTokens] != 0) {
      row.logits[token] = logit += biases[token % kChunkTokens];
    }
    if (params.allowed && !(params.allowed[token / 32] >> (token % 32) & 1)) {
      row.logits[token] = logit = NAN;
    } else if (penalizes && seen[token % kChunkTokens] != 0) {
      row.logits[token] = logit = penalize(logit, row.sampling, seen[token % kChunkTokens] - kSeen);
    }
    best = max(best, Rank{rank_of(logit, token)});
  }
  best = block_reduce(best, slots, Max{});
  if (threadIdx.x == 0) row.chunks[blockIdx.x].best = best;
}

__global__ void __launch_bounds__(kChunkThreads) draw_kernel(SampleArguments a) {
  __shared__ Rank slots[kWarp];
  __shared__ Mass histogram[kBins];
  griddepcontrol_launch_dependents();
  SampledRow row(a, blockIdx.y);
  for (int bin = threadIdx.x; row.has_cutoff() && bin < kBins; bin += kChunkThreads)
    histogram[bin] = 0;
  griddepcontrol_wait();
  if (row.sampling.temperature <= 0) return;

  float logits[kThreadTokens];
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) logits[i] = row.logit(chunk_token(i));
  if (!row.find_best(a.chunk_count)) return;
  Rank winner = 0;
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    const int bin = row.bin(logits[i]);
    if (bin == kBins) continue;
    winner = max(winner, row.noisy_rank(logits[i], chunk_token(i)));
    if (row.has_cutoff()) atomicAdd(&histogram[bin], row.has_top_k() ? 1 : row.mass(logits[i]));
  }
  winner = block_reduce(winner, slots, Max{});
  if (threadIdx.x == 0) row.chunks[blockIdx.x].winner = winner;
  for (int bin = threadIdx.x; row.has_cutoff() && bin < kBins; bin += kChunkThreads) {
    if (histogram[bin] != 0) atomicAdd(&row.histogram[bin], histogram[bin]);
  }
}

// Called by a warp. Calls visit(logit, token) for a chunk's logits from `low` to `high`, which are
// few. The loads are unrolled, to be in flight together, and the visits are not, to keep them
// small.
template <typename Visit>
__device__ __forceinline__ void scan_chunk(const SampledRow& row, int chunk, float low, float high,
                                           Visit visit) {
  constexpr int kBatch = 32;
#pragma unroll 1
  for (int done = 0; done < kChunkTokens; done += kBatch * kWarp) {
    const int first = chunk * kChunkTokens + done + threadIdx.x % kWarp;
    uint32_t found = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int token = first + i * kWarp;
      const float logit = row.logits[min(token, row.vocabulary - 1)];
      found |= static_cast<uint32_t>(token < row.vocabulary && logit >= low && logit <= high) << i;
    }
    for (; found != 0; found &= found - 1) {
      const int token = first + (__ffs(found) - 1) * kWarp;
      visit(row.logits[token], token);
    }
  }
}

// The histogram's bin in which the running sum from the best bin reaches what top-k or top-p wants.
struct Crossing {
  int bin;      // the last one if the sum never does
  Mass wanted;  // from that bin
};

__device__ Crossing find_crossing(const SampledRow& row) {
  __shared__ Mass slots[2][kWarp];
  __shared__ Crossing crossing;
  const Mass own[2] = {row.histogram[2 * threadIdx.x], row.histogram[2 * threadIdx.x + 1]};
  if (threadIdx.x == 0) crossing = {kBins - 1, 0};
  Mass before = block_exclusive_sum(own[0] + own[1], slots[0]);
  const double total = block_reduce(own[0] + own[1], slots[1], Sum{});
  const Mass wanted =
      row.has_top_k() ? row.sampling.top_k : max(__double2ull_ru(row.sampling.top_p * total), 1ULL);
#pragma unroll
  for (int i = 0; i < 2; before += own[i++]) {
    if (before < wanted && before + own[i] >= wanted) {
      crossing = {2 * static_cast<int>(threadIdx.x) + i, wanted - before};
    }
  }
  __syncthreads();
  return crossing;
}

// Called by the whole block. Returns the lowest rank that top-k and top-p keep.
__device__ Rank find_cutoff(const SampledRow& row, int chunk_count, int32_t* shortlist) {
  __shared__ int listed;
  __shared__ Mass slots[kWarp];
  __shared__ Rank lowest_slots[kWarp];
  if (threadIdx.x == 0) listed = 0;
  const Crossing crossing = find_crossing(row);

  // Top-p after top-k needs the mass of all k tokens. Otherwise the crossing bin is enough.
  const int first_bin = row.has_top_k() ? 0 : crossing.bin;
  for (int chunk = threadIdx.x / kWarp; chunk < chunk_count; chunk += kSelectThreads / kWarp) {
    if (row.bin(score_of(row.chunks[chunk].best)) > crossing.bin) continue;
    scan_chunk(row, chunk, row.logit_at(crossing.bin + 1, -1), row.logit_at(first_bin, 1),
               [&](float logit, int token) {
                 const int bin = row.bin(logit);
                 if (bin >= first_bin && bin <= crossing.bin)
                   shortlist[atomicAdd(&listed, 1)] = token;
               });
  }
  __syncthreads();

  Rank cutoff = 0;
  const auto listed_rank = [&](int i) { return rank_of(row.logits[shortlist[i]], shortlist[i]); };
  const Rank first = threadIdx.x < listed ? listed_rank(threadIdx.x) : 0;  // seldom are there more
  const auto each_kept = [&](auto visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < listed; i += kSelectThreads) {
      const Rank rank = i < kSelectThreads ? first : listed_rank(i);
      if (rank >= cutoff) visit(rank);
    }
  };
  Rank lowest = 0;  // complemented, which turns the maximum into a minimum
  each_kept([&](Rank rank) { lowest = max(lowest, ~rank); });
  cutoff = ~block_reduce(lowest, lowest_slots, Max{});
  if (row.has_top_k() && listed > row.sampling.top_k) {
    const auto one = [](Rank) { return 1U; };
    cutoff = max(cutoff, radix_select(each_kept, one, row.sampling.top_k));
  }
  if (row.sampling.top_p >= 1 || listed == 1) return cutoff;

  Mass total = 0;
  each_kept([&](Rank rank) { total += row.mass(score_of(rank)); });
  const float unit = kWholeMass / static_cast<float>(block_reduce(total, slots, Sum{}));
  const float wanted = row.has_top_k() ? row.sampling.top_p * kWholeMass : crossing.wanted * unit;
  const auto mass = [&](Rank rank) { return __float2uint_rn(row.mass(score_of(rank)) * unit); };
  return max(cutoff, radix_select(each_kept, mass, max(__float2uint_ru(wanted), 1U)));
}

__global__ void __launch_bounds__(kSelectThreads, 1) finish_kernel(SampleArguments a) {
  __shared__ Rank slots[kWarp];
  griddepcontrol_launch_dependents();
  SampledRow row(a, blockIdx.x);
  int32_t& sampled = a.tokens[a.sampling_rows[blockIdx.x].slot];
  griddepcontrol_wait();
  const bool finite = row.find_best(a.chunk_count);
  if (!finite || row.sampling.temperature <= 0) {
    if (threadIdx.x == 0) sampled = finite ? token_of(row.best) : a.fallback;
    return;
  }

  int32_t* shortlist = a.shortlists + size_t{blockIdx.x} * a.vocabulary;
  const Rank cutoff = row.has_cutoff() ? find_cutoff(row, a.chunk_count, shortlist) : 0;
  const auto is_kept = [&](Rank winner) {
    return cutoff == 0 || rank_of(row.logits[token_of(winner)], token_of(winner)) >= cutoff;
  };
  Rank winner = 0;
  for (int chunk = threadIdx.x; chunk < a.chunk_count; chunk += kSelectThreads) {
    const Rank own = row.chunks[chunk].winner;
    if (own != 0 && is_kept(own)) winner = max(winner, own);
  }
  const Rank leader = winner = block_reduce(winner, slots, Max{});

  // Only a chunk whose dropped winner beat the leader can hold a kept token that does.
  for (int chunk = threadIdx.x / kWarp; chunk < a.chunk_count; chunk += kSelectThreads / kWarp) {
    if (row.chunks[chunk].winner <= leader || row.chunks[chunk].best < cutoff) continue;
    scan_chunk(row, chunk, fmaxf(score_of(cutoff), -INFINITY), INFINITY,
               [&](float logit, int token) {
                 if (rank_of(logit, token) >= cutoff)
                   winner = max(winner, row.noisy_rank(logit, token));
               });
  }
  __syncthreads();
  winner = block_reduce(winner, slots, Max{});
  if (threadIdx.x == 0) sampled = token_of(winner);

  if (!a.sampling_rows[blockIdx.x].keep_filtered) return;
#pragma unroll 4
  for (int token = threadIdx.x; token < a.vocabulary; token += kSelectThreads) {
    const float logit = row.logits[token], score = row.score(logit);
    row.logits[token] = rank_of(logit, token) >= cutoff && score >= row.min_score ? score : NAN;
  }
}

struct SuppressArguments {
  float* logits;
  int vocabulary;
  const int32_t* tokens;
  int count;
};

__global__ void suppress_kernel(SuppressArguments a) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  float* row = a.logits + size_t{blockIdx.x} * a.vocabulary;
  for (int i = threadIdx.x; i < a.count; i += blockDim.x) row[a.tokens[i]] = -INFINITY;
}

}  // namespace

// Always for the most rows, because a workspace that grows discards the CUDA graphs.
size_t sample_workspace_bytes(int vocabulary) {
  return kMaxLogitRows * (sizeof(Chunk) * ceil_div(vocabulary, kChunkTokens) +
                          sizeof(Mass) * kBins + sizeof(int32_t) * vocabulary);
}

void sample(Stream& stream, float* logits, int rows, int vocabulary,
            const SamplingRow* sampling_rows, int32_t* tokens, int32_t fallback) {
  const int chunk_count = ceil_div(vocabulary, kChunkTokens);
  auto* chunks = reinterpret_cast<Chunk*>(stream.workspace(sample_workspace_bytes(vocabulary)));
  auto* histograms = reinterpret_cast<Mass*>(chunks + kMaxLogitRows * chunk_count);
  auto* shortlists = reinterpret_cast<int32_t*>(histograms + kMaxLogitRows * kBins);
  const SampleArguments arguments{logits,     vocabulary, sampling_rows, chunk_count, chunks,
                                  histograms, shortlists, tokens,        fallback};
  stream.launch(prepare_kernel, {dim3(chunk_count, rows), kChunkThreads}, arguments);
  stream.launch(draw_kernel, {dim3(chunk_count, rows), kChunkThreads}, arguments);
  stream.launch(finish_kernel, {dim3(rows), kSelectThreads}, arguments);
}

void suppress(Stream& stream, float* logits, int rows, int vocabulary, const int32_t* tokens,
              int count) {
  stream.launch(suppress_kernel, {dim3(rows), 4 * kWarp}, {logits, vocabulary, tokens, count});
}

}  // namespace draftline::cuda
