// A Gated DeltaNet in one kernel, from the projections' sums to the next matmul's input.
//
// A block takes one value head of one sequence and keeps its state matrix in registers. Rows go
// through shared memory in runs of up to 16, and only the recurrence itself is sequential. Logged
// rows, the inputs that earlier passes kept for replay (RecurrentView in ops/batch.h), run the same
// code as new rows.
//
// A head's matrix and log belong to its block alone, and an earlier forward pass wrote them. So the
// block replays the logged rows before its PDL wait, while the projections still run.
#include "cuda/gemm/matmul.h"
#include "cuda/recurrent/delta_feeder.cuh"
#include "cuda/recurrent/delta_state.cuh"
#include "cuda/recurrent/recurrent.h"

namespace draftline::cuda {
namespace {

using namespace delta;

// For decoding. One team does everything, in at most half an SM's registers, so that under PDL it
// fits beside the matmuls on either side.
template <int Size>
__global__ void __launch_bounds__(2 * Size, 2)
    delta_net_kernel(const __grid_constant__ DeltaArguments a) {
  __shared__ Stage<Size> stage;
  __shared__ SequenceSlice slice;
  __shared__ __align__(16) float norm_weights[Size];
  griddepcontrol_launch_dependents();
  if (threadIdx.x == 0) slice = a.slices[blockIdx.y];
  __syncthreads();
  const RecurrentView& view = slice.state_view;
  StateMatrix<Size> matrix;
  matrix.load(a.net.matrix(a.layout, view, blockIdx.x), view.from == 0);
  RunFeeder<Size> feeder(a, slice, norm_weights);

#pragma unroll 1
  for (int position = view.from;;) {
    if (position == view.to && position > 0) matrix.store(a.net.matrix(a.layout, view, blockIdx.x));
    if (position == slice.position) griddepcontrol_wait();
    const Run run = run_at(slice, position);
    if (run.count == 0) return;
    feeder.prepare(run, stage);
    feeder.prefetch_after(run);
    __syncthreads();
    matrix.advance(run, stage, stage.outputs);
    __syncthreads();
    feeder.finish(run, stage);
    position += run.count;
  }
}

// For prefill. One team runs the recurrence on one stage, while a second team finishes the run
// before it and prepares the run after it in the other stage.
//
// If there are SMs to spare, a head gets a cluster of two blocks. Both prepare every run, and each
// runs the recurrence for half of the columns. The first collects the outputs and finishes them.
template <int Size>
__global__ void __launch_bounds__(4 * Size, 1)
    delta_net_prefill_kernel(const __grid_constant__ DeltaArguments a) {
  extern __shared__ float4 two_stages[];
  __shared__ SequenceSlice slice;
  __shared__ __align__(16) float norm_weights[Size];
  auto* stages = reinterpret_cast<Stage<Size>*>(two_stages);
  griddepcontrol_launch_dependents();
  if (threadIdx.x == 0) slice = a.slices[blockIdx.y];
  __syncthreads();
  griddepcontrol_wait();
  const RecurrentView& view = slice.state_view;
  const bool paired = gridDim.z > 1;
  const auto swap_stages = [&] { paired ? barrier_cluster() : bar_sync<2>(4 * Size / kWarp); };

  if (threadIdx.x < 2 * Size) {
    if (paired && threadIdx.x / Size != blockIdx.z) return;
    Stage<Size>* collected = paired ? mapa(stages, 0) : stages;
    StateMatrix<Size> matrix;
    matrix.load(a.net.matrix(a.layout, view, blockIdx.x), view.from == 0);
    swap_stages();
#pragma unroll 1
    for (int position = view.from, i = 0;; i ^= 1) {
      if (position == view.to && position > 0)
        matrix.store(a.net.matrix(a.layout, view, blockIdx.x));
      swap_stages();
      const Run run = run_at(slice, position);
      if (run.count == 0) return;
      matrix.advance(run, stages[i], collected[i].outputs);
      position += run.count;
    }
  }
  RunFeeder<Size> feeder(a, slice, norm_weights);
  swap_stages();  // both blocks have read the log's history before either writes to the log
  Run previous{};
#pragma unroll 1
  for (int position = view.from, i = 0;; i ^= 1) {
    const Run run = run_at(slice, position);
    feeder.prefetch_after(run);
    if (run.count > 0) feeder.prepare(run, stages[i]);
    swap_stages();
    if (blockIdx.z == 0) feeder.finish(previous, stages[i ^ 1]);
    if (run.count == 0) return;
    previous = run;
    position += run.count;
  }
}

// The projections' outputs are side by side, and z may lie in any of them.
float z_norm(const DeltaNet& net) {
  float norm = 0;
  int begin = net.column(3, 0), end = begin + net.value_width();
  for (const Linear& linear : net.projections) {
    if (!linear.weight) continue;
    const int first = std::max(begin, 0), count = std::min(end, linear.weight->outputs) - first;
    if (count > 0) norm = std::max(norm, max_row_norm(*linear.weight, first, count));
    begin -= linear.weight->outputs, end -= linear.weight->outputs;
  }
  return norm;
}

template <int Size>
void launch(Stream& stream, const ForwardBatch& batch, const DeltaArguments& arguments) {
  const dim3 grid(arguments.net.value_heads, batch.slice_count);
  const unsigned sms = stream.device().multiProcessorCount;
  const bool few_blocks = grid.x * grid.y <= sms;
  if (few_blocks && batch.longest_slice > 2 * kRun) {
    const unsigned cluster = stream.hopper() && 2 * grid.x * grid.y <= sms ? 2 : 1;
    return stream.launch(delta_net_prefill_kernel<Size>,
                         {.grid = dim3(grid.x, grid.y, cluster),
                          .threads = 4 * Size,
                          .shared_bytes = 2 * sizeof(Stage<Size>),
                          .cluster = cluster},
                         arguments);
  }
  // If the blocks do not fit beside the matmul's, the first SMs to come free would take two each,
  // and run them at half the speed.
  const bool one_per_sm = few_blocks && stream.previous_uses_most_registers();
  stream.launch(delta_net_kernel<Size>, {grid, 2 * Size, 0, one_per_sm}, arguments);
}

void launch(Stream& stream, const ForwardBatch& batch, const DeltaArguments& arguments) {
  if (arguments.net.head_size == 32) return launch<32>(stream, batch, arguments);
  if (arguments.net.head_size == 64) return launch<64>(stream, batch, arguments);
  launch<128>(stream, batch, arguments);
}

}  // namespace

void CudaRecurrentOps::delta_net(const Activations& in, const DeltaNet& net,
                                 const RecurrentLayout& layout, const ForwardBatch& batch,
                                 Activations& out) {
  const auto& [first, second, third, fourth] = net.projections;
  const SplitKSums projected =
      matmul_split_k(stream_, in, batch.row_count, {first, second, third, fourth});
  launch(stream_, batch,
         {net, layout, batch.slices, projected, view_of(in).bounds, z_norm(net), view_of(out)});
}

void CudaRecurrentOps::replay_log(const DeltaNet& net, const RecurrentLayout& layout,
                                  const ForwardBatch& batch) {
  launch(stream_, batch, {net, layout, batch.slices});
}

}  // namespace draftline::cuda
