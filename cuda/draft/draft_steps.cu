// One link of the heads that draft token after token. These kernels are all latency, so each does
// as much as it can without a result from another block.
#include "cuda/common/ptx.cuh"
#include "cuda/common/selection.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/draft/drafting.h"
#include "cuda/gemm/lookup.cuh"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kCellThreads = 128;
constexpr int kPoolBatch = 2;  // fours of columns per lane whose loads are in flight together
constexpr int kFinalThreads = 256;
constexpr int kRaceThreads = 512;
constexpr int kRaceBatch = 4;                           // candidates per thread
constexpr int kRaceLength = kRaceThreads * kRaceBatch;  // and per block

struct CellArguments {
  Partials products;
  RnnCell cell;
  DraftStep step;
  RowsView out;  // may have no halves
};

__global__ void __launch_bounds__(kCellThreads) cell_kernel(CellArguments a) {
  release_next();
  const int sequence = blockIdx.y, column = blockIdx.x * kCellThreads + threadIdx.x;
  const int draft = a.step.draft(sequence);
  await_previous();
  if (draft < 0 || column >= a.cell.width) return;

  float y[3] = {};
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) {
    if (gate < a.cell.gates()) y[gate] = total(a.products, sequence, gate * a.cell.width + column);
  }
  const float value = apply_cell(a.cell, a.step.index == 0, sequence, draft, column, y);
  if (a.out.halves) *a.out.at(sequence, column) = __half_as_ushort(finite_half(value));
}

struct DrawArguments {
  DraftStepLogits logits;
  DraftStep step;
  DraftSlots slots;
  int heats;
  Rank* winners;  // [chain][heat]
  MatrixView table;
  int width;  // 0 without feedback
  float* floats;
  RowsView rows;
};

// What the host wrote about a chain's draw, which a block can read while it waits.
struct Ticket {
  int draft = -1;
  int slot = 0;
  float temperature = 0;
  uint64_t key = 0;

  __device__ __forceinline__ Rank rank(float logit, int32_t token) const {
    return rank_of(noisy_score(logit, temperature, key, token), token);
  }
};

__device__ __forceinline__ Ticket ticket_for(const DrawArguments& a, int sequence) {
  const int draft = a.step.draft(sequence);
  if (draft < 0) return {};
  const SamplingRow& params = a.slots.sampling_rows[draft];
  return {draft, params.slot, params.sampling.temperature,
          noise_key(params.sampling.seed, params.position)};
}

// The best of this thread's columns among the kRaceLength from `first`.
__device__ __forceinline__ Rank race(const DraftStepLogits& l, int sequence, const Ticket& ticket,
                                     int first) {
  float* row = l.logits + static_cast<size_t>(ticket.draft) * l.columns;
  first += threadIdx.x;
  int tokens[kRaceBatch];
  float logits[kRaceBatch];
#pragma unroll
  for (int i = 0; i < kRaceBatch; ++i) {
    const int column = min(first + i * kRaceThreads, l.columns - 1);
    const bool real = first + i * kRaceThreads < l.columns;
    tokens[i] = l.token(column);
    logits[i] = real ? row[column] : 0;
    if (l.addition) logits[i] += l.addition[static_cast<size_t>(sequence) * l.columns + column];
  }
  Rank leader = 0;
#pragma unroll
  for (int i = 0; i < kRaceBatch; ++i) {
    if (first + i * kRaceThreads >= l.columns) break;
    if (l.addition) row[first + i * kRaceThreads] = logits[i];
    leader = max(leader, ticket.rank(logits[i], tokens[i]));
  }
  return leader;
}

__global__ void __launch_bounds__(kRaceThreads) heat_kernel(DrawArguments a) {
  __shared__ Rank slots[kWarp];
  release_next();
  const int sequence = blockIdx.y, heat = blockIdx.x;
  const Ticket ticket = ticket_for(a, sequence);
  const int ahead = heat * kRaceLength + threadIdx.x * kRaceBatch;
  if (ticket.draft >= 0 && ahead < a.logits.columns) {
    prefetch_l2(a.logits.logits + static_cast<size_t>(ticket.draft) * a.logits.columns + ahead);
  }
  await_previous();
  if (ticket.draft < 0) return;
  const Rank winner =
      reduce_block(race(a.logits, sequence, ticket, heat * kRaceLength), slots, Max{});
  if (threadIdx.x == 0) a.winners[sequence * a.heats + heat] = winner;
}

struct PoolArguments {
  DrawArguments params;
  Partials products;  // the first layer's, then the aside
  CandidatePool pool;
  int width;
};

// Called by a warp. It works out the first layer's activation for itself, which is quicker than
// waiting for another to.
__device__ __forceinline__ float correction(const PoolArguments& a, int sequence, int draft,
                                            size_t candidate) {
  const float* precomputed = a.pool.precomputed + static_cast<size_t>(draft) * a.width;
  float sum = 0;
  for (int column = 4 * (threadIdx.x % kWarp); column < a.width; column += 4 * kWarp * kPoolBatch) {
    float4 before[kPoolBatch], row[kPoolBatch];
#pragma unroll
    for (int i = 0; i < kPoolBatch; ++i) {
      const int own = column + 4 * kWarp * i, at = min(own, a.width - 4);
      const auto load = [&](const float* from) {
        return *reinterpret_cast<const float4*>(from + at);
      };
      row[i] = own < a.width ? load(a.pool.rows + candidate * a.width) : float4{};
      before[i] = load(precomputed);
#pragma unroll 4
      for (int split = 0; split < a.products.splits; ++split) {
        const float4 part = load(a.products.at(split, sequence, 0));
        before[i] = {before[i].x + part.x, before[i].y + part.y, before[i].z + part.z,
                     before[i].w + part.w};
      }
    }
    const auto add = [&](float u, float weight) {
      sum = fmaf(__fdividef(u, 1 + __expf(-u)), weight, sum);
    };
#pragma unroll
    for (int i = 0; i < kPoolBatch; ++i) {
      add(before[i].x, row[i].x), add(before[i].y, row[i].y);
      add(before[i].z, row[i].z), add(before[i].w, row[i].w);
    }
  }
  return reduce_lanes(sum, Sum{});
}

// A heat of a pool, with a warp to each candidate. The blocks after the last heat sum the aside.
__global__ void __launch_bounds__(kPoolHeat* kWarp) pool_kernel(PoolArguments a) {
  __shared__ Rank slots[kWarp];
  release_next();
  const int sequence = blockIdx.y, heat = blockIdx.x;
  const Ticket ticket = ticket_for(a.params, sequence);
  await_previous();
  if (ticket.draft < 0) return;

  if (heat >= a.params.heats) {
    const int asides = a.products.columns - a.width;
    const int column = (heat - a.params.heats) * blockDim.x + threadIdx.x;
    if (column >= asides) return;
    a.pool.aside_out[static_cast<size_t>(sequence) * asides + column] =
        total(a.products, sequence, a.width + column);
    return;
  }
  Rank own = 0;
  if (const int index = heat * kPoolHeat + threadIdx.x / kWarp; index < a.pool.count) {
    const size_t candidate = static_cast<size_t>(sequence) * a.pool.count + index;
    const int32_t token = a.pool.columns[candidate];
    float& logit =
        a.params.logits.logits[static_cast<size_t>(ticket.draft) * a.params.logits.columns + token];
    const bool leads = threadIdx.x % kWarp == 0;
    const float base = leads ? logit : 0;
    const float corrected = base + correction(a, sequence, ticket.draft, candidate);
    if (leads) own = ticket.rank(logit = corrected, token);
  }
  const Rank winner = reduce_block(own, slots, Max{});
  if (threadIdx.x == 0) a.params.winners[sequence * a.params.heats + heat] = winner;
}

// A block finds a chain's token, and feeds its row of the table back.
template <typename Format>
__global__ void __launch_bounds__(kFinalThreads) final_kernel(DrawArguments a) {
  __shared__ Rank slots[kWarp];
  release_next();
  const int sequence = blockIdx.x;
  const Ticket ticket = ticket_for(a, sequence);
  await_previous();
  if (ticket.draft < 0) return;

  Rank leader = 0;
  for (int heat = threadIdx.x; heat < a.heats; heat += kFinalThreads) {
    leader = max(leader, a.winners[sequence * a.heats + heat]);
  }
  const int token = token_of(reduce_block(leader, slots, Max{}));
  if (threadIdx.x == 0) a.slots.tokens[ticket.slot] = token;
  if (a.width == 0) return;

  auto* floats = reinterpret_cast<float4*>(a.floats + static_cast<size_t>(sequence) * a.width);
  look_up<Format>(a.table, a.width, token, 1, [&](int column, float4 low, float4 high) {
    floats[column / 4] = low, floats[column / 4 + 1] = high;
    *reinterpret_cast<uint4*>(a.rows.at(sequence, column)) = {
        saturated_pair(low.x, low.y), saturated_pair(low.z, low.w), saturated_pair(high.x, high.y),
        saturated_pair(high.z, high.w)};
  });
}

void run_final(Stream& stream, DrawArguments arguments, const PreviousEmbedding& prev_embedding) {
  arguments.table.type = DType::F16;
  if (prev_embedding.table) {
    arguments.table = view_of(*prev_embedding.table);
    arguments.width = prev_embedding.table->inputs;
    arguments.floats = prev_embedding.floats;
    arguments.rows = view_of(*prev_embedding.rows);
  }
  const auto kernel = with_format(
      arguments.table.type, [](auto tag) { return &final_kernel<typename decltype(tag)::type>; });
  stream.launch(kernel, {dim3(arguments.step.sequences.count), kFinalThreads}, arguments);
}

}  // namespace

void CudaDraftOps::project_cell(const Activations& in, const Weight& weight, const RnnCell& cell,
                                const DraftStep& step, Activations* out) {
  const Partials products = multiply_split(stream_, in, step.sequences.count, {Linear{&weight}});
  stream_.launch(cell_kernel,
                 {dim3(ceil_div(cell.width, kCellThreads), step.sequences.count), kCellThreads},
                 {products, cell, step, out ? view_of(*out) : RowsView{}});
}

void CudaDraftOps::sample_draft_step(const DraftStepLogits& logits, const DraftStep& step,
                                     const DraftSlots& slots,
                                     const PreviousEmbedding& prev_embedding) {
  const int sequences = step.sequences.count, heats = ceil_div(logits.columns, kRaceLength);
  auto* winners = reinterpret_cast<Rank*>(stream_.scratch(sizeof(Rank) * sequences * heats));
  const DrawArguments params{logits, step, slots, heats, winners};
  stream_.launch(heat_kernel, {dim3(heats, sequences), kRaceThreads}, params);
  run_final(stream_, params, prev_embedding);
}

void CudaDraftOps::sample_from_pool(const Activations& in, const CandidatePool& pool, float* logits,
                                    int columns, const DraftStep& step, const DraftSlots& slots,
                                    const PreviousEmbedding& prev_embedding) {
  constexpr int kThreads = kPoolHeat * kWarp;
  const int sequences = step.sequences.count, heats = ceil_div(pool.count, kPoolHeat);
  const Partials products = multiply_split(stream_, in, sequences, {{pool.down}, {pool.aside}});
  const DrawArguments params{
      {logits, columns}, step, slots, heats, reinterpret_cast<Rank*>(pool_winners_.get())};
  stream_.launch(pool_kernel,
                 {dim3(heats + ceil_div(pool.aside->outputs, kThreads), sequences), kThreads},
                 {params, products, pool, pool.down->outputs});
  run_final(stream_, params, prev_embedding);
}

}  // namespace draftline::cuda
