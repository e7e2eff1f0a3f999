// One draft step of the heads that choose token after token (DSpark and Domino). These kernels are
// bound by latency, so each does all that it can without a result from another block.
//
// Sampling is a Gumbel-max in two kernels: a winner for each chunk of the candidates, then the best
// of those winners.
#include "cuda/common/radix_select.cuh"
#include "cuda/common/row_scale.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/draft/drafting.h"
#include "cuda/gemm/dequantize_row.cuh"
#include "cuda/gemm/matmul.h"

namespace draftline::cuda {
namespace {

constexpr int kCellThreads = 128;
constexpr int kPoolBatch = 2;  // float4s per lane whose loads are in flight together
constexpr int kFinalThreads = 256;
constexpr int kChunkThreads = 512;
constexpr int kThreadTokens = 4;                             // candidates per thread
constexpr int kChunkTokens = kChunkThreads * kThreadTokens;  // and per block

struct CellArguments {
  SplitKSums projected;
  RnnCell cell;
  DraftStep step;
  ActivationsView out;  // may be empty
};

__global__ void __launch_bounds__(kCellThreads) cell_kernel(CellArguments a) {
  griddepcontrol_launch_dependents();
  const int sequence = blockIdx.y, column = blockIdx.x * kCellThreads + threadIdx.x;
  const int draft = a.step.draft(sequence);
  griddepcontrol_wait();
  if (draft < 0 || column >= a.cell.width) return;

  float y[3] = {};
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) {
    if (gate < a.cell.gates())
      y[gate] = sum_splits(a.projected, sequence, gate * a.cell.width + column);
  }
  const float value = apply_cell(a.cell, a.step.index == 0, sequence, draft, column, y);
  if (!a.out.values) return;
  *a.out.at(sequence, column) = __half_as_ushort(__float2half_rn(value));
  if (column == 0) a.out.bounds[sequence] = kUnscaled;
}

struct DrawArguments {
  DraftStepLogits logits;
  DraftStep step;
  DraftSlots slots;
  int chunks;
  Rank* winners;  // [sequence][chunk]
  WeightView table;
  int width;  // 0 if the token is not embedded for the next step
  float* floats;
  ActivationsView rows;
};

// The noise for a sequence's draft. The host wrote it, so it can be read before the PDL wait.
struct DraftNoise {
  int draft = -1;
  int slot = 0;
  float temperature = 0;
  uint64_t key = 0;

  __device__ __forceinline__ Rank rank(float logit, int32_t token) const {
    return rank_of(noisy_score(logit, temperature, key, token), token);
  }
};

__device__ __forceinline__ DraftNoise noise_for(const DrawArguments& a, int sequence) {
  const int draft = a.step.draft(sequence);
  if (draft < 0) return {};
  const SamplingRow& params = a.slots.sampling_rows[draft];
  return {draft, params.slot, params.sampling.temperature,
          noise_key(params.sampling.seed, params.position)};
}

// The best of this thread's columns among the kChunkTokens from `first`.
__device__ __forceinline__ Rank thread_winner(const DraftStepLogits& l, int sequence,
                                              const DraftNoise& noise, int first) {
  float* row = l.logits + static_cast<size_t>(noise.draft) * l.columns;
  first += threadIdx.x;
  int tokens[kThreadTokens];
  float logits[kThreadTokens];
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    const int column = min(first + i * kChunkThreads, l.columns - 1);
    const bool valid = first + i * kChunkThreads < l.columns;
    tokens[i] = l.token(column);
    logits[i] = valid ? row[column] : 0;
    if (l.addition) logits[i] += l.addition[static_cast<size_t>(sequence) * l.columns + column];
  }
  Rank winner = 0;
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    if (first + i * kChunkThreads >= l.columns) break;
    if (l.addition) row[first + i * kChunkThreads] = logits[i];
    winner = max(winner, noise.rank(logits[i], tokens[i]));
  }
  return winner;
}

__global__ void __launch_bounds__(kChunkThreads) chunk_winner_kernel(DrawArguments a) {
  __shared__ Rank slots[kWarp];
  griddepcontrol_launch_dependents();
  const int sequence = blockIdx.y, chunk = blockIdx.x;
  const DraftNoise noise = noise_for(a, sequence);
  const int ahead = chunk * kChunkTokens + threadIdx.x * kThreadTokens;
  if (noise.draft >= 0 && ahead < a.logits.columns) {
    prefetch_l2(a.logits.logits + static_cast<size_t>(noise.draft) * a.logits.columns + ahead);
  }
  griddepcontrol_wait();
  if (noise.draft < 0) return;
  const Rank winner =
      block_reduce(thread_winner(a.logits, sequence, noise, chunk * kChunkTokens), slots, Max{});
  if (threadIdx.x == 0) a.winners[sequence * a.chunks + chunk] = winner;
}

struct PoolArguments {
  DrawArguments params;
  SplitKSums projected;  // the first layer's, then the extra matmul's
  CandidatePool pool;
  int width;
};

// Called by a warp, for one candidate. Each warp computes the first layer's activation again, which
// is quicker than waiting for another warp's.
__device__ __forceinline__ float correction(const PoolArguments& a, int sequence, int draft,
                                            size_t candidate) {
  const float* precomputed = a.pool.precomputed + static_cast<size_t>(draft) * a.width;
  float sum = 0;
  for (int column = 4 * (threadIdx.x % kWarp); column < a.width; column += 4 * kWarp * kPoolBatch) {
    Vec4 hidden[kPoolBatch], weights[kPoolBatch];
#pragma unroll
    for (int i = 0; i < kPoolBatch; ++i) {
      const int own = column + 4 * kWarp * i, at = min(own, a.width - 4);
      weights[i] = own < a.width ? Vec4::load(a.pool.rows + candidate * a.width + at) : Vec4{};
      hidden[i] = Vec4::load(precomputed + at);
      hidden[i].add(1, sum_splits_vec<4>(a.projected, sequence, at));
    }
#pragma unroll
    for (int i = 0; i < 4 * kPoolBatch; ++i) {
      const float u = hidden[i / 4].v[i % 4];
      sum = fmaf(__fdividef(u, 1 + __expf(-u)), weights[i / 4].v[i % 4], sum);
    }
  }
  return warp_reduce(sum, Sum{});
}

// A block takes a chunk of the pool, with a warp for each candidate. The blocks after the last
// chunk add up the splits of the second matmul, CandidatePool::extra.
__global__ void __launch_bounds__(kPoolBlockCandidates* kWarp) pool_kernel(PoolArguments a) {
  __shared__ Rank slots[kWarp];
  griddepcontrol_launch_dependents();
  const int sequence = blockIdx.y, chunk = blockIdx.x;
  const DraftNoise noise = noise_for(a.params, sequence);
  griddepcontrol_wait();
  if (noise.draft < 0) return;

  if (chunk >= a.params.chunks) {
    const int extras = a.projected.columns - a.width;
    const int column = (chunk - a.params.chunks) * blockDim.x + threadIdx.x;
    if (column >= extras) return;
    a.pool.extra_out[static_cast<size_t>(sequence) * extras + column] =
        sum_splits(a.projected, sequence, a.width + column);
    return;
  }
  Rank own = 0;
  if (const int index = chunk * kPoolBlockCandidates + threadIdx.x / kWarp; index < a.pool.count) {
    const size_t candidate = static_cast<size_t>(sequence) * a.pool.count + index;
    const int32_t token = a.pool.columns[candidate];
    float& logit =
        a.params.logits.logits[static_cast<size_t>(noise.draft) * a.params.logits.columns + token];
    const bool leads = threadIdx.x % kWarp == 0;
    const float base = leads ? logit : 0;
    const float corrected = base + correction(a, sequence, noise.draft, candidate);
    if (leads) own = noise.rank(logit = corrected, token);
  }
  const Rank winner = block_reduce(own, slots, Max{});
  if (threadIdx.x == 0) a.params.winners[sequence * a.params.chunks + chunk] = winner;
}

// A block finds a sequence's token, and embeds it for the next step.
template <typename Format>
__global__ void __launch_bounds__(kFinalThreads) finish_step_kernel(DrawArguments a) {
  __shared__ Rank slots[kWarp];
  griddepcontrol_launch_dependents();
  const int sequence = blockIdx.x;
  const DraftNoise noise = noise_for(a, sequence);
  griddepcontrol_wait();
  if (noise.draft < 0) return;

  Rank winner = 0;
  for (int chunk = threadIdx.x; chunk < a.chunks; chunk += kFinalThreads) {
    winner = max(winner, a.winners[sequence * a.chunks + chunk]);
  }
  const int token = token_of(block_reduce(winner, slots, Max{}));
  if (threadIdx.x == 0) a.slots.tokens[noise.slot] = token;
  if (a.width == 0) return;

  dequantize_row<Format>(a.table, a.width, token, 1, [&](int column, const Vec8& values) {
    values.store(a.floats + static_cast<size_t>(sequence) * a.width + column);
    values.store(a.rows, sequence, column);
  });
  if (threadIdx.x == 0) a.rows.bounds[sequence] = kUnscaled;
}

void finish_step(Stream& stream, DrawArguments arguments, const PreviousEmbedding& prev_embedding) {
  arguments.table.type = DType::F16;
  if (prev_embedding.table) {
    arguments.table = view_of(*prev_embedding.table);
    arguments.width = prev_embedding.table->inputs;
    arguments.floats = prev_embedding.floats;
    arguments.rows = view_of(*prev_embedding.rows);
  }
  const auto kernel = with_format(arguments.table.type, [](auto tag) {
    return &finish_step_kernel<typename decltype(tag)::type>;
  });
  stream.launch(kernel, {dim3(arguments.step.sequences.count), kFinalThreads}, arguments);
}

}  // namespace

void CudaDraftOps::project_cell(const Activations& in, const Weight& weight, const RnnCell& cell,
                                const DraftStep& step, Activations* out) {
  const SplitKSums projected = matmul_split_k(stream_, in, step.sequences.count, {Linear{&weight}});
  stream_.launch(cell_kernel,
                 {dim3(ceil_div(cell.width, kCellThreads), step.sequences.count), kCellThreads},
                 {projected, cell, step, out ? view_of(*out) : ActivationsView{}});
}

void CudaDraftOps::sample_draft_step(const DraftStepLogits& logits, const DraftStep& step,
                                     const DraftSlots& slots,
                                     const PreviousEmbedding& prev_embedding) {
  const int sequences = step.sequences.count, chunks = ceil_div(logits.columns, kChunkTokens);
  auto* winners = reinterpret_cast<Rank*>(stream_.workspace(sizeof(Rank) * sequences * chunks));
  const DrawArguments params{logits, step, slots, chunks, winners};
  stream_.launch(chunk_winner_kernel, {dim3(chunks, sequences), kChunkThreads}, params);
  finish_step(stream_, params, prev_embedding);
}

void CudaDraftOps::sample_from_pool(const Activations& in, const CandidatePool& pool, float* logits,
                                    int columns, const DraftStep& step, const DraftSlots& slots,
                                    const PreviousEmbedding& prev_embedding) {
  constexpr int kThreads = kPoolBlockCandidates * kWarp;
  const int sequences = step.sequences.count, chunks = ceil_div(pool.count, kPoolBlockCandidates);
  const SplitKSums projected = matmul_split_k(stream_, in, sequences, {{pool.down}, {pool.extra}});
  const DrawArguments params{
      {logits, columns}, step, slots, chunks, reinterpret_cast<Rank*>(pool_winners_.get())};
  stream_.launch(pool_kernel,
                 {dim3(chunks + ceil_div(pool.extra->outputs, kThreads), sequences), kThreads},
                 {params, projected, pool, pool.down->outputs});
  finish_step(stream_, params, prev_embedding);
}

}  // namespace draftline::cuda
