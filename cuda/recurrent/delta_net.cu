// A Gated DeltaNet in one kernel, from the projections' sums to the next matmul's input.
//
// A block takes one value head of one sequence and keeps its state matrix in registers: a thread
// has two value columns by a quarter of the keys. Rows go through shared memory in runs of up to
// 16, and only the recurrence itself is sequential. Logged rows, the inputs that earlier passes
// kept for replay (RecurrentView in ops/batch.h), run the same code as new rows.
//
// A head's matrix and log belong to its block alone, and an earlier forward pass wrote them. So the
// block replays the logged rows before its PDL wait, while the projections still run.
#include "cuda/gemm/matmul.h"
#include "cuda/norm/row.cuh"
#include "cuda/recurrent/recurrent.h"

namespace draftline::cuda {
namespace {

constexpr int kRun = 16;
constexpr int kHistory = DeltaNet::kTaps - 1;
static_assert(DeltaNet::kTaps == 4, "a channel's taps are one float4");

struct DeltaArguments {
  DeltaNet net;
  RecurrentLayout layout;
  const SequenceSlice* slices;
  SplitKSums projected;
  const float* input_bounds;
  float z_norm;  // max_row_norm() of the projection to z
  ActivationsView out;
};

// The L2 normalization of q and k is applied to their dot products, not to the vectors.
struct alignas(16) RowScalars {
  float beta, decay, q_scale, k_scale;
};

template <int Size>
struct Stage {
  static constexpr int kQ = 0, kK = Size, kV = 2 * Size, kZ = 3 * Size;
  alignas(16) float rows[kRun][4 * Size];
  alignas(16) float outputs[kRun][Size];
  RowScalars scalars[kRun];
  float bounds[kRun];  // of the output rows; see row_scale.cuh
};

// Consecutive positions that are all logged or all new.
struct Run {
  int begin;
  int count;
  bool is_new;
  int first_row;  // in the batch, if is_new
};

template <typename T>
__device__ __forceinline__ T& as(float* at) {
  return *reinterpret_cast<T*>(at);
}

__device__ __forceinline__ float logistic(float x) { return __fdividef(1, 1 + __expf(-x)); }

// A team is a group of 2 * Size threads with one role, as in warp specialization. This is a
// thread's index in its team.
template <int Size>
__device__ __forceinline__ unsigned member() {
  return threadIdx.x % (2 * Size);
}

// Walks a thread through the log's slots without a division for each.
template <int Size>
class LogCursor {
 public:
  __device__ __forceinline__ LogCursor(const DeltaArguments& a, const RecurrentView& view,
                                       int position)
      : first_(a.net.logged(a.layout, view, blockIdx.x, 0) + 2 * member<Size>()),
        stride_(view.slot_bytes / sizeof(float)),
        slots_(view.slots),
        slot_(position % slots_) {}

  __device__ __forceinline__ float2* next() {
    float* at = first_ + slot_ * stride_;
    slot_ = slot_ + 1 < slots_ ? slot_ + 1 : 0;
    return reinterpret_cast<float2*>(at);
  }

 private:
  float* first_;
  size_t stride_;
  int slots_, slot_;
};

// A thread's two neighbouring channels of q, k, v or z, from the projection or the log to the
// stage. Only this thread touches them on the way, so none of it needs a barrier.
template <int Size>
class Channels {
 public:
  __device__ __forceinline__ Channels(const DeltaArguments& a, const RecurrentView& view)
      : a_(a), view_(view) {
    LogCursor<Size> log(a, view, max(view.from - kHistory, 0));
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      history_[i] = convolved() && view.from - kHistory + i >= 0 ? __ldcg(log.next()) : float2{};
    }
    const auto* taps = reinterpret_cast<const float4*>(a.net.convolution) + column();
    taps_[0] = convolved() ? taps[0] : float4{};
    taps_[1] = convolved() ? taps[1] : float4{};
  }

  __device__ __forceinline__ void load_logged(const Run& run, Stage<Size>& stage) const {
    if (!convolved()) return;
    LogCursor<Size> log(a_, view_, run.begin);
#pragma unroll 4
    for (int r = 0; r < run.count; ++r) staged(stage, r) = __ldcg(log.next());
  }

  // The loads of eight rows are in flight together.
  __device__ __forceinline__ void load_new(const Run& run, Stage<Size>& stage) const {
    constexpr int kTogether = 8;
#pragma unroll 1
    for (int first = 0; first < run.count; first += kTogether) {
      float2 sums[kTogether] = {};
#pragma unroll 1
      for (int split = 0; split < a_.projected.splits; ++split) {
        float* values = a_.projected.at(split, run.first_row + first, column());
        float2 parts[kTogether];
#pragma unroll
        for (int r = 0; r < kTogether; ++r) {
          parts[r] =
              first + r < run.count ? as<float2>(values + r * a_.projected.columns) : float2{};
        }
#pragma unroll
        for (int r = 0; r < kTogether; ++r) sums[r].x += parts[r].x, sums[r].y += parts[r].y;
      }
#pragma unroll
      for (int r = 0; r < kTogether; ++r) staged(stage, first + r) = sums[r];
    }
  }

  // A prompt's projections are too large to have stayed in L2. Sixteen threads share each cache
  // line of a row, so each of them prefetches that line for a different row.
  __device__ __forceinline__ void prefetch(int first_row, int end) const {
    const int row = first_row + member<Size>() % kRun;
#pragma unroll 1
    for (int split = 0; row < end && split < a_.projected.splits; ++split) {
      prefetch_l2(a_.projected.at(split, row, column()));
      if (member<Size>() < 2 * kRun)
        prefetch_l2(
            a_.projected.at(split, row, a_.net.gate_column(member<Size>() / kRun, blockIdx.x)));
    }
  }

  // Logs what a later pass may need, convolves all but z, and applies SiLU.
  __device__ __forceinline__ void activate(const Run& run, Stage<Size>& stage) {
    if (!run.is_new && !convolved()) return;
    LogCursor<Size> log(a_, view_, run.begin);
    const int first_logged = run.is_new ? view_.to - kHistory - run.begin : kRun;
#pragma unroll 4
    for (int r = 0; r < run.count; ++r) {
      float2 x = staged(stage, r);
      if (convolved()) {
        float2* slot = log.next();
        if (r >= first_logged) __stcg(slot, x);
        const float2 y = {convolve(taps_[0], history_[0].x, history_[1].x, history_[2].x, x.x),
                          convolve(taps_[1], history_[0].y, history_[1].y, history_[2].y, x.y)};
        history_[0] = history_[1], history_[1] = history_[2], history_[2] = x;
        x = y;
      }
      staged(stage, r) = {x.x * logistic(x.x), x.y * logistic(x.y)};
    }
  }

 private:
  __device__ __forceinline__ static int offset() { return 2 * member<Size>(); }
  __device__ __forceinline__ static bool convolved() { return offset() < Stage<Size>::kZ; }
  __device__ __forceinline__ static float2& staged(Stage<Size>& stage, int r) {
    return as<float2>(stage.rows[r] + offset());
  }
  __device__ __forceinline__ static float convolve(float4 taps, float a, float b, float c,
                                                   float d) {
    return fmaf(taps.w, d, fmaf(taps.z, c, fmaf(taps.y, b, taps.x * a)));
  }
  __device__ __forceinline__ int column() const {
    return a_.net.column(offset() / Size, blockIdx.x) + offset() % Size;
  }

  const DeltaArguments& a_;
  const RecurrentView& view_;
  float4 taps_[2];
  float2 history_[kHistory];  // the oldest first
};

// The two gate inputs: thread 2r takes row r's b, and thread 2r + 1 its a.
template <int Size>
__device__ __forceinline__ float& logged_gate(const DeltaArguments& a, const RecurrentView& view,
                                              const Run& run) {
  return a.net.logged(a.layout, view, blockIdx.x,
                      run.begin + member<Size>() / 2)[3 * Size + member<Size>() % 2];
}

template <int Size>
__device__ __forceinline__ float load_gate(const DeltaArguments& a, const RecurrentView& view,
                                           const Run& run) {
  if (member<Size>() >= 2 * run.count) return 0;
  if (!run.is_new) return logged_gate<Size>(a, view, run);
  return sum_splits(a.projected, run.first_row + member<Size>() / 2,
                    a.net.gate_column(member<Size>() % 2, blockIdx.x));
}

template <int Size>
__device__ __forceinline__ void stage_gate(const DeltaArguments& a, const RecurrentView& view,
                                           const Run& run, float gate, float rate, float bias,
                                           Stage<Size>& stage) {
  const int r = member<Size>() / 2;
  if (r >= run.count) return;
  if (run.is_new && run.begin + r >= view.to - kHistory) logged_gate<Size>(a, view, run) = gate;
  if (member<Size>() % 2 == 0) {
    stage.scalars[r].beta = logistic(gate);
  } else {
    const float x = gate + bias;
    stage.scalars[r].decay = expf(rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))));
  }
}

// For sums across a row, Size / 8 neighbouring lanes take eight values each.
template <int Size>
struct RowLanes {
  static constexpr int kLanes = Size / 8;
  __device__ __forceinline__ static int row() { return member<Size>() / kLanes; }
  __device__ __forceinline__ static int column() { return member<Size>() % kLanes * 8; }

  // All lanes must call it. Those of rows past the run read nothing.
  __device__ __forceinline__ static float squares(const Run& run, float* values) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float4 x = row() < run.count ? as<float4>(values + column() + i) : float4{};
      sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
    }
    return warp_reduce<kLanes>(sum, Sum{});
  }
};

template <int Size>
__device__ __forceinline__ void stage_scales(const Run& run, Stage<Size>& stage) {
  using Lanes = RowLanes<Size>;
  const float q = Lanes::squares(run, stage.rows[Lanes::row()] + stage.kQ);
  const float k = Lanes::squares(run, stage.rows[Lanes::row()] + stage.kK);
  if (Lanes::column() > 0) return;
  stage.scalars[Lanes::row()].q_scale = rsqrtf((q + DeltaNet::kUnitEpsilon) * Size);
  stage.scalars[Lanes::row()].k_scale = rsqrtf(k + DeltaNet::kUnitEpsilon);
}

// No block sees a whole output row, so its bound comes from the weights: the normalized head is at
// most sqrt(Size) times the norm's largest weight, and |SiLU(z)| is at most |z|. Returns the factor
// that takes the input's L2 norm to that bound.
template <int Size>
__device__ __forceinline__ float output_bound_factor(const DeltaArguments& a) {
  float largest = 0;
#pragma unroll
  for (int i = member<Size>() % kWarp; i < Size; i += kWarp) {
    largest = fmaxf(largest, fabsf(a.net.norm.weight[i]));
  }
  return warp_reduce(largest, Max{}) * sqrtf(Size) * a.z_norm;
}

template <int Size>
__device__ __forceinline__ void write_outputs(const DeltaArguments& a, const Run& run,
                                              Stage<Size>& stage) {
  using Lanes = RowLanes<Size>;
  const int r = Lanes::row(), column = Lanes::column();
  const float scale = inverse_rms(Lanes::squares(run, stage.outputs[r]), Size, a.net.norm.epsilon);
  if (r >= run.count) return;
  const float bound = stage.bounds[r];
  const Vec8 normalized =
      Vec8::load(stage.outputs[r] + column) * scale * Vec8::load(a.net.norm.weight + column);
  (normalized * Vec8::load(stage.rows[r] + stage.kZ + column) * store_scale(bound))
      .store(a.out.at(run.first_row + r, blockIdx.x * Size + column));
  if (blockIdx.x + column == 0) a.out.bounds[run.first_row + r] = bound;
}

// A thread's part of the matrix. Lane 8g + i of a warp has the warp's ith pair of columns and keys
// 16j + 4g to 16j + 4g + 3, so that a warp reads q and k as broadcasts. In memory it is
// [j][column][thread] float4s.
template <int Size>
class StateMatrix {
 public:
  __device__ __forceinline__ void load(float* stored, bool zero) {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) m_[i / 2][i % 2] = zero ? float4{} : at(stored, i);
  }

  __device__ __forceinline__ void store(float* stored) const {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) at(stored, i) = m_[i / 2][i % 2];
  }

  // `outputs` is that of `stage`, or of the same stage in another block.
  __device__ __forceinline__ void advance(const Run& run, Stage<Size>& stage,
                                          float (*outputs)[Size]) {
    const int quarter = member<Size>() % kWarp / 8;
    const int column = member<Size>() / kWarp * 16 + member<Size>() % 8 * 2;
#pragma unroll 1
    for (int r = 0; r < run.count; ++r) {
      float* keys = stage.rows[r] + stage.kK + 4 * quarter;
      const RowScalars s = stage.scalars[r];
      const float2 v = as<float2>(stage.rows[r] + stage.kV + column);
      const float2 recalled = times(keys);
      const float forget = -s.decay * s.k_scale, learn = s.beta * s.k_scale;
      const float delta[2] = {fmaf(forget, recalled.x, v.x) * learn,
                              fmaf(forget, recalled.y, v.y) * learn};
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        const float4 k = as<float4>(keys + 16 * j);
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          float4& m = m_[j][c];
          m = {fmaf(k.x, delta[c], m.x * s.decay), fmaf(k.y, delta[c], m.y * s.decay),
               fmaf(k.z, delta[c], m.z * s.decay), fmaf(k.w, delta[c], m.w * s.decay)};
        }
      }
      if (!run.is_new) continue;
      const float2 o = times(stage.rows[r] + stage.kQ + 4 * quarter);
      if (quarter == 0) as<float2>(outputs[r] + column) = {o.x * s.q_scale, o.y * s.q_scale};
    }
  }

 private:
  static constexpr int kVectors = Size / 16;

  __device__ __forceinline__ static float4& at(float* stored, int i) {
    return as<float4>(stored + 4 * (i * 2 * Size + member<Size>()));
  }

  // M^T x for this thread's columns, the same in the four lanes that share them.
  __device__ __forceinline__ float2 times(float* x) const {
    float even[2] = {}, odd[2] = {};
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const float4 four = as<float4>(x + 16 * j);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        even[c] = fmaf(m_[j][c].z, four.z, fmaf(m_[j][c].x, four.x, even[c]));
        odd[c] = fmaf(m_[j][c].w, four.w, fmaf(m_[j][c].y, four.y, odd[c]));
      }
    }
    float2 sum = {even[0] + odd[0], even[1] + odd[1]};
#pragma unroll
    for (int distance = 8; distance < kWarp; distance *= 2) {
      sum.x += __shfl_xor_sync(kAllLanes, sum.x, distance);
      sum.y += __shfl_xor_sync(kAllLanes, sum.y, distance);
    }
    return sum;
  }

  float4 m_[kVectors][2];
};

// Everything but the recurrence: one team's work before and after it, for each run.
template <int Size>
class RunFeeder {
 public:
  __device__ __forceinline__ RunFeeder(const DeltaArguments& a, const SequenceSlice& slice)
      : a_(a),
        slice_(slice),
        rate_(a.net.decay_rate[blockIdx.x]),
        bias_(a.net.decay_bias[blockIdx.x]),
        bound_factor_(output_bound_factor<Size>(a)),
        channels_(a, slice.state_view) {}

  // Fills the stage with q, k, v, z and the scalars. A barrier must follow.
  __device__ __forceinline__ void prepare(const Run& run, Stage<Size>& stage) {
    const RecurrentView& view = slice_.state_view;
    const int row = RowLanes<Size>::row();
    const float gate = load_gate<Size>(a_, view, run);
    const float input_bound =
        run.is_new && row < run.count ? a_.input_bounds[run.first_row + row] : 0;
    if (run.is_new) {
      channels_.load_new(run, stage);
      channels_.prefetch(run.first_row + run.count, slice_.first_row + slice_.rows);
    } else {
      channels_.load_logged(run, stage);
    }
    stage_gate(a_, view, run, gate, rate_, bias_, stage);
    channels_.activate(run, stage);
    if (RowLanes<Size>::column() == 0) stage.bounds[row] = bound_factor_ * input_bound;
    synchronize();
    stage_scales(run, stage);
  }

  __device__ __forceinline__ void finish(const Run& run, Stage<Size>& stage) const {
    if (!run.is_new) return;
    write_outputs(a_, run, stage);
    synchronize();
  }

 private:
  __device__ __forceinline__ static void synchronize() { bar_sync<1>(2 * Size / kWarp); }

  const DeltaArguments& a_;
  const SequenceSlice& slice_;
  float rate_, bias_, bound_factor_;
  Channels<Size> channels_;
};

// The run from `position`, which is empty at the slice's end.
__device__ __forceinline__ Run run_at(const SequenceSlice& slice, int position) {
  return {position, end_of_run(slice, position, kRun) - position, position >= slice.position,
          slice.first_row + position - slice.position};
}

// For decoding. One team does everything, in at most half an SM's registers, so that under PDL it
// fits beside the matmuls on either side.
template <int Size>
__global__ void __launch_bounds__(2 * Size, 2)
    delta_net_kernel(const __grid_constant__ DeltaArguments a) {
  __shared__ Stage<Size> stage;
  __shared__ SequenceSlice slice;
  griddepcontrol_launch_dependents();
  if (threadIdx.x == 0) slice = a.slices[blockIdx.y];
  __syncthreads();
  const RecurrentView& view = slice.state_view;
  StateMatrix<Size> matrix;
  matrix.load(a.net.matrix(a.layout, view, blockIdx.x), view.from == 0);
  RunFeeder<Size> feeder(a, slice);

#pragma unroll 1
  for (int position = view.from;;) {
    if (position == view.to && position > 0) matrix.store(a.net.matrix(a.layout, view, blockIdx.x));
    if (position == slice.position) griddepcontrol_wait();
    const Run run = run_at(slice, position);
    if (run.count == 0) return;
    feeder.prepare(run, stage);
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
  RunFeeder<Size> feeder(a, slice);
  swap_stages();  // both blocks have read the log's history before either writes to the log
  Run previous{};
#pragma unroll 1
  for (int position = view.from, i = 0;; i ^= 1) {
    const Run run = run_at(slice, position);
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
  const bool one_per_sm = few_blocks && stream.previous_kernel().uses_most_registers;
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
