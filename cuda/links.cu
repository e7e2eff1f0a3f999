// One link of the heads that draft token after token. These kernels are all latency, so each does
// as much as it can without a result from another block.
#include "cuda/drafting.h"
#include "cuda/formats.cuh"
#include "cuda/kernels.h"
#include "cuda/partials.cuh"
#include "cuda/ptx.cuh"
#include "cuda/selection.cuh"

namespace draftline::cuda {
namespace {

constexpr int kCellThreads = 128;
constexpr int kPoolWarps = 8;
constexpr int kPoolBatch = 8;  // columns per lane whose loads are in flight together
constexpr int kRaceThreads = 512;
constexpr int kRaceBatch = 4;                           // candidates per thread
constexpr int kRaceLength = kRaceThreads * kRaceBatch;  // and per block
constexpr int kGroupsPerSlice = kTileInputs / kGroup;

struct CellArguments {
  Partials products;
  Cell cell;
  Link link;
  RowsView out;  // may have no halves
};

__global__ void __launch_bounds__(kCellThreads) cell_kernel(CellArguments a) {
  release_next();
  const int chain = blockIdx.y, column = blockIdx.x * kCellThreads + threadIdx.x;
  const int draft = a.link.draft(chain);
  await_previous();
  if (draft < 0 || column >= a.cell.width) return;

  float y[3] = {};
#pragma unroll
  for (int gate = 0; gate < 3; ++gate) {
    if (gate < a.cell.gates()) y[gate] = total(a.products, chain, gate * a.cell.width + column);
  }
  const float value = apply_cell(a.cell, a.link.index == 0, chain, draft, column, y);
  if (a.out.halves) *a.out.at(chain, column) = __half_as_ushort(finite_half(value));
}

struct PoolArguments {
  Partials products;  // the first layer's, then the aside
  Pool pool;
  int width;
  Link link;
  float* out;
};

// A warp takes a row. Each works out the first layer's activation for itself, which is quicker
// than waiting for another to.
__global__ void __launch_bounds__(kPoolWarps* kWarp) pool_kernel(PoolArguments a) {
  release_next();
  const int chain = blockIdx.y, draft = a.link.draft(chain);
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int lane = thread % kWarp, index = thread / kWarp;
  await_previous();
  if (draft < 0) return;

  const int asides = a.products.columns - a.width;
  if (index >= a.pool.count) {
    const int column = thread - a.pool.count * kWarp;
    if (column < asides) {
      a.pool.aside_out[static_cast<size_t>(chain) * asides + column] =
          total(a.products, chain, a.width + column);
    }
    return;
  }
  const size_t at = static_cast<size_t>(chain) * a.pool.count + index;
  const float* given = a.pool.given + static_cast<size_t>(draft) * a.width;
  float sum = 0;
  for (int first = lane; first < a.width; first += kPoolBatch * kWarp) {
    float before[kPoolBatch], row[kPoolBatch];
#pragma unroll
    for (int i = 0; i < kPoolBatch; ++i) {
      const int column = min(first + i * kWarp, a.width - 1);
      before[i] = total(a.products, chain, column) + given[column];
      row[i] = first + i * kWarp < a.width ? a.pool.rows[at * a.width + column] : 0;
    }
#pragma unroll
    for (int i = 0; i < kPoolBatch; ++i) {
      sum = fmaf(__fdividef(before[i], 1 + __expf(-before[i])), row[i], sum);
    }
  }
  sum = reduce_lanes(sum, Sum{});
  if (lane == 0) a.out[at] = sum;
}

struct DrawArguments {
  LinkLogits logits;
  Link link;
  DraftSlots slots;
  int heats;      // 0 if the final has few enough candidates to race them itself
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
};

__device__ __forceinline__ Ticket ticket_for(const DrawArguments& a, int chain) {
  const int draft = a.link.draft(chain);
  if (draft < 0) return {};
  const Draw& draw = a.slots.draws[draft];
  return {draft, draw.slot, draw.sampling.temperature,
          noise_key(draw.sampling.seed, draw.position)};
}

// The best of this thread's candidates among the kRaceLength from `first`.
__device__ __forceinline__ Rank race(const LinkLogits& l, int chain, const Ticket& ticket,
                                     int first) {
  float* row = l.logits + static_cast<size_t>(ticket.draft) * l.columns;
  int columns[kRaceBatch], tokens[kRaceBatch];
  float logits[kRaceBatch];
#pragma unroll
  for (int i = 0; i < kRaceBatch; ++i) {
    const int candidate = first + i * kRaceThreads + static_cast<int>(threadIdx.x);
    columns[i] = candidate < l.candidates ? l.column(chain, candidate) : -1;
    tokens[i] = columns[i] < 0 ? 0 : l.token(columns[i]);
    logits[i] = columns[i] < 0 ? 0 : row[columns[i]];
    if (l.addition && columns[i] >= 0) {
      logits[i] += l.addition[static_cast<size_t>(chain) * l.candidates + candidate];
    }
  }
  Rank leader = 0;
#pragma unroll
  for (int i = 0; i < kRaceBatch; ++i) {
    if (columns[i] < 0) continue;
    if (l.addition) row[columns[i]] = logits[i];
    const float score = noisy_score(logits[i], ticket.temperature, ticket.key, tokens[i]);
    leader = max(leader, Rank{rank_of(score, tokens[i])});
  }
  return leader;
}

__global__ void __launch_bounds__(kRaceThreads) heat_kernel(DrawArguments a) {
  __shared__ Rank slots[kWarp];
  release_next();
  const int chain = blockIdx.y, heat = blockIdx.x;
  const Ticket ticket = ticket_for(a, chain);
  await_previous();
  if (ticket.draft < 0) return;
  const Rank winner = reduce_block(race(a.logits, chain, ticket, heat * kRaceLength), slots, Max{});
  if (threadIdx.x == 0) a.winners[chain * a.heats + heat] = winner;
}

// A block finds a chain's token, then unpacks its row of the table as embed() does.
template <typename Format>
__global__ void __launch_bounds__(kRaceThreads) final_kernel(DrawArguments a) {
  __shared__ Rank slots[kWarp];
  release_next();
  const int chain = blockIdx.x;
  const Ticket ticket = ticket_for(a, chain);
  await_previous();
  if (ticket.draft < 0) return;

  Rank leader = a.heats == 0 ? race(a.logits, chain, ticket, 0) : 0;
  for (int heat = threadIdx.x; heat < a.heats; heat += kRaceThreads) {
    leader = max(leader, a.winners[chain * a.heats + heat]);
  }
  const int token = token_of(reduce_block(leader, slots, Max{}));
  if (threadIdx.x == 0) a.slots.tokens[ticket.slot] = token;
  if (a.width == 0) return;

  const bool bottom = token % kTileOutputs >= 8;
  const float scale = a.table.scales[token];
  for (int group = threadIdx.x; group < a.width / kGroup; group += kRaceThreads) {
    Format format;
    format.load(a.table.tile(group / kGroupsPerSlice, token / kTileOutputs),
                token % 8 * 4 + group % kGroupsPerSlice);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const Quarter q = format.quarter(quarter);
      const int column = group * kGroup + 8 * quarter;
      float2 v[4];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const float2 pair = __half22float2(as_pair(bottom ? q.bottom[p] : q.top[p]));
        v[p] = {pair.x * scale, pair.y * scale};
      }
      auto* out =
          reinterpret_cast<float4*>(a.floats + static_cast<size_t>(chain) * a.width + column);
      out[0] = {v[0].x, v[0].y, v[1].x, v[1].y};
      out[1] = {v[2].x, v[2].y, v[3].x, v[3].y};
      *reinterpret_cast<uint4*>(a.rows.at(chain, column)) = {
          saturated_pair(v[0].x, v[0].y), saturated_pair(v[1].x, v[1].y),
          saturated_pair(v[2].x, v[2].y), saturated_pair(v[3].x, v[3].y)};
    }
  }
}

}  // namespace

void CudaDraftOps::project_cell(const Activations& in, const Weight& weight, const Cell& cell,
                                const Link& link, Activations* out) {
  const Partials products = multiply_split(stream_, in, link.chains.count, {Linear{&weight}});
  stream_.launch(cell_kernel,
                 {dim3(ceil_div(cell.width, kCellThreads), link.chains.count), kCellThreads},
                 {products, cell, link, out ? view_of(*out) : RowsView{}});
}

void CudaDraftOps::project_pool(const Activations& in, const Pool& pool, const Link& link,
                                float* out) {
  const int chains = link.chains.count;
  const Partials products = multiply_split(stream_, in, chains, {{pool.down}, {pool.aside}});
  const int warps = pool.count + ceil_div(pool.aside->outputs, kWarp);
  stream_.launch(pool_kernel, {dim3(ceil_div(warps, kPoolWarps), chains), kPoolWarps * kWarp},
                 {products, pool, pool.down->outputs, link, out});
}

void CudaDraftOps::draw_link(const LinkLogits& logits, const Link& link, const DraftSlots& slots,
                             const Feedback& feedback) {
  const int chains = link.chains.count;
  const int heats = logits.candidates > kRaceLength ? ceil_div(logits.candidates, kRaceLength) : 0;
  auto* winners = reinterpret_cast<Rank*>(stream_.scratch(sizeof(Rank) * chains * heats));
  DrawArguments arguments{logits, link, slots, heats, winners, {.type = DType::F16}};
  if (feedback.table) {
    arguments.table = view_of(*feedback.table);
    arguments.width = feedback.table->inputs;
    arguments.floats = feedback.floats;
    arguments.rows = view_of(*feedback.rows);
  }
  if (heats > 0) stream_.launch(heat_kernel, {dim3(heats, chains), kRaceThreads}, arguments);
  const auto kernel = with_format(
      arguments.table.type, [](auto tag) { return &final_kernel<typename decltype(tag)::type>; });
  stream_.launch(kernel, {dim3(chains), kRaceThreads}, arguments);
}

}  // namespace draftline::cuda
