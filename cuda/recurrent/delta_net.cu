// A Gated DeltaNet, from the projections' outputs to the input of the next product, in one kernel.
//
// A block takes one value head of one segment and keeps its matrix in registers: a thread has two
// value columns by a quarter of the keys. Rows go through shared memory in runs of up to 16, and
// only the recurrence itself is sequential. Logged rows run the very code that new rows do.
//
// A head's matrix and log are its block's alone, and were last written by an earlier pass. So the
// block loads the matrix, folds the logged rows in and stores it while the projections still run.
#include "cuda/common/ptx.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/recurrent/delta_net.h"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kRun = 16;
constexpr int kHistory = DeltaNet::kTaps - 1;
static_assert(DeltaNet::kTaps == 4, "a channel's taps are one float4");

struct DeltaArguments {
  DeltaNet net;
  RecurrentLayout recurrent_layout;
  const SequenceSlice* slices;
  Partials projected;
  RowsView out;
};

// q and k stay as SiLU left them. What would make them unit vectors scales the sums instead.
struct alignas(16) RowScalars {
  float strength, decay, q_scale, k_scale;
};

template <int Size>
struct Stage {
  static constexpr int kQ = 0, kK = Size, kV = 2 * Size, kZ = 3 * Size;
  alignas(16) float rows[kRun][4 * Size];
  alignas(16) float outputs[kRun][Size];
  RowScalars scalars[kRun];
};

// Consecutive positions that are all logged or all new.
struct Run {
  int begin;
  int count;
  bool fresh;
  int first_row;  // in the step, if fresh
};

template <typename T>
__device__ __forceinline__ T& as(float* at) {
  return *reinterpret_cast<T*>(at);
}

__device__ __forceinline__ float logistic(float x) { return __fdividef(1, 1 + __expf(-x)); }

// A thread's place in the log, from slot to slot without a division for each.
class LogCursor {
 public:
  __device__ __forceinline__ LogCursor(const DeltaArguments& a, const RecurrentView& state_view,
                                       int position)
      : first_(a.net.logged(a.recurrent_layout, state_view, blockIdx.x, 0) + 2 * threadIdx.x),
        stride_(state_view.slot_bytes / sizeof(float)),
        slots_(state_view.slots),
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
  __device__ __forceinline__ Channels(const DeltaArguments& a, const RecurrentView& state_view)
      : a_(a), state_view_(state_view) {
    LogCursor log(a, state_view, max(state_view.from - kHistory, 0));
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      history_[i] =
          convolved() && state_view.from - kHistory + i >= 0 ? __ldcg(log.next()) : float2{};
    }
    const auto* taps = reinterpret_cast<const float4*>(a.net.convolution) + column();
    taps_[0] = convolved() ? taps[0] : float4{};
    taps_[1] = convolved() ? taps[1] : float4{};
  }

  __device__ __forceinline__ void load_logged(const Run& run, Stage<Size>& stage) const {
    if (!convolved()) return;
    LogCursor log(a_, state_view_, run.begin);
#pragma unroll 4
    for (int r = 0; r < run.count; ++r) staged(stage, r) = __ldcg(log.next());
  }

  // The loads of eight rows are in flight together.
  __device__ __forceinline__ void load_fresh(const Run& run, Stage<Size>& stage) const {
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

  // A prompt's projections are too large to have stayed in L2. Of the 16 threads that share a line
  // of each row, each asks for one row.
  __device__ __forceinline__ void prefetch(int first_row, int end) const {
    const int row = first_row + threadIdx.x % kRun;
#pragma unroll 1
    for (int split = 0; row < end && split < a_.projected.splits; ++split) {
      prefetch_l2(a_.projected.at(split, row, column()));
      if (threadIdx.x < 2 * kRun)
        prefetch_l2(
            a_.projected.at(split, row, a_.net.gate_column(threadIdx.x / kRun, blockIdx.x)));
    }
  }

  // Logs what a later pass may need, convolves all but z, and applies SiLU.
  __device__ __forceinline__ void activate(const Run& run, Stage<Size>& stage) {
    if (!run.fresh && !convolved()) return;
    LogCursor log(a_, state_view_, run.begin);
    const int first_logged = run.fresh ? state_view_.to - kHistory - run.begin : kRun;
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
  __device__ __forceinline__ static int offset() { return 2 * threadIdx.x; }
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
  const RecurrentView& state_view_;
  float4 taps_[2];
  float2 history_[kHistory];  // the oldest first
};

// Thread 2r takes row r's b, and thread 2r + 1 its a.
template <int Size>
__device__ __forceinline__ float& logged_gate(const DeltaArguments& a,
                                              const RecurrentView& state_view, const Run& run) {
  return a.net.logged(a.recurrent_layout, state_view, blockIdx.x,
                      run.begin + threadIdx.x / 2)[3 * Size + threadIdx.x % 2];
}

template <int Size>
__device__ __forceinline__ float load_gate(const DeltaArguments& a, const RecurrentView& state_view,
                                           const Run& run) {
  if (threadIdx.x >= 2 * run.count) return 0;
  if (!run.fresh) return logged_gate<Size>(a, state_view, run);
  return total(a.projected, run.first_row + threadIdx.x / 2,
               a.net.gate_column(threadIdx.x % 2, blockIdx.x));
}

template <int Size>
__device__ __forceinline__ void stage_gate(const DeltaArguments& a, const RecurrentView& state_view,
                                           const Run& run, float gate, float rate, float bias,
                                           Stage<Size>& stage) {
  const int r = threadIdx.x / 2;
  if (r >= run.count) return;
  if (run.fresh && run.begin + r >= state_view.to - kHistory)
    logged_gate<Size>(a, state_view, run) = gate;
  if (threadIdx.x % 2 == 0) {
    stage.scalars[r].strength = logistic(gate);
  } else {
    const float x = gate + bias;
    stage.scalars[r].decay = expf(rate * (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))));
  }
}

// For sums across a row, Size / 8 neighbouring lanes take eight values each.
template <int Size>
struct Octets {
  static constexpr int kLanes = Size / 8;
  __device__ __forceinline__ static int row() { return threadIdx.x / kLanes; }
  __device__ __forceinline__ static int column() { return threadIdx.x % kLanes * 8; }

  // All lanes must call it. Those of rows past the run read nothing.
  __device__ __forceinline__ static float squares(const Run& run, float* values) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float4 x = row() < run.count ? as<float4>(values + column() + i) : float4{};
      sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
    }
    return reduce_lanes<kLanes>(sum, Sum{});
  }
};

template <int Size>
__device__ __forceinline__ void stage_scales(const Run& run, Stage<Size>& stage) {
  using Mine = Octets<Size>;
  const float q = Mine::squares(run, stage.rows[Mine::row()] + stage.kQ);
  const float k = Mine::squares(run, stage.rows[Mine::row()] + stage.kK);
  if (Mine::column() > 0) return;
  stage.scalars[Mine::row()].q_scale = rsqrtf((q + DeltaNet::kUnitEpsilon) * Size);
  stage.scalars[Mine::row()].k_scale = rsqrtf(k + DeltaNet::kUnitEpsilon);
}

template <int Size>
__device__ __forceinline__ void write_outputs(const DeltaArguments& a, const Run& run,
                                              Stage<Size>& stage) {
  using Mine = Octets<Size>;
  const int r = Mine::row();
  const float scale = rsqrtf(Mine::squares(run, stage.outputs[r]) / Size + a.net.norm.epsilon);
  if (r >= run.count) return;
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int column = Mine::column() + 4 * i;
    const float4 o = as<float4>(stage.outputs[r] + column);
    const float4 z = as<float4>(stage.rows[r] + stage.kZ + column);
    const float4 w = *reinterpret_cast<const float4*>(a.net.norm.weight + column);
    pairs[2 * i] = saturated_pair(o.x * scale * w.x * z.x, o.y * scale * w.y * z.y);
    pairs[2 * i + 1] = saturated_pair(o.z * scale * w.z * z.z, o.w * scale * w.w * z.w);
  }
  *reinterpret_cast<uint4*>(a.out.at(run.first_row + r, blockIdx.x * Size + Mine::column())) = {
      pairs[0], pairs[1], pairs[2], pairs[3]};
}

// A thread's part of the matrix. Lane 8g + i of a warp has the warp's ith pair of columns and keys
// 16j + 4g to 16j + 4g + 3, so that a warp reads q and k as broadcasts. In memory it is
// [j][column][thread] float4s.
template <int Size>
class Matrix {
 public:
  __device__ __forceinline__ void load(float* stored, bool zero) {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) m_[i / 2][i % 2] = zero ? float4{} : at(stored, i);
  }

  __device__ __forceinline__ void store(float* stored) const {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) at(stored, i) = m_[i / 2][i % 2];
  }

  __device__ __forceinline__ void advance(const Run& run, Stage<Size>& stage) {
    const int quarter = threadIdx.x % kWarp / 8;
    const int column = threadIdx.x / kWarp * 16 + threadIdx.x % 8 * 2;
#pragma unroll 1
    for (int r = 0; r < run.count; ++r) {
      float* keys = stage.rows[r] + stage.kK + 4 * quarter;
      const RowScalars s = stage.scalars[r];
      const float2 v = as<float2>(stage.rows[r] + stage.kV + column);
      const float2 recalled = times(keys);
      const float fade = -s.decay * s.k_scale, gain = s.strength * s.k_scale;
      const float delta[2] = {fmaf(fade, recalled.x, v.x) * gain,
                              fmaf(fade, recalled.y, v.y) * gain};
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        const float4 k = as<float4>(keys + 16 * j);
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          float4& m = m_[j][c];
          m = {fmaf(k.x, delta[c], m.x * s.decay), fmaf(k.y, delta[c], m.y * s.decay),
               fmaf(k.z, delta[c], m.z * s.decay), fmaf(k.w, delta[c], m.w * s.decay)};
        }
      }
      if (!run.fresh) continue;
      const float2 o = times(stage.rows[r] + stage.kQ + 4 * quarter);
      if (quarter == 0) as<float2>(stage.outputs[r] + column) = {o.x * s.q_scale, o.y * s.q_scale};
    }
  }

 private:
  static constexpr int kQuads = Size / 16;

  __device__ __forceinline__ static float4& at(float* stored, int i) {
    return as<float4>(stored + 4 * (i * 2 * Size + threadIdx.x));
  }

  // M^T x for this thread's columns, the same in the four lanes that share them.
  __device__ __forceinline__ float2 times(float* x) const {
    float even[2] = {}, odd[2] = {};
#pragma unroll
    for (int j = 0; j < kQuads; ++j) {
      const float4 quad = as<float4>(x + 16 * j);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        even[c] = fmaf(m_[j][c].z, quad.z, fmaf(m_[j][c].x, quad.x, even[c]));
        odd[c] = fmaf(m_[j][c].w, quad.w, fmaf(m_[j][c].y, quad.y, odd[c]));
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

  float4 m_[kQuads][2];
};

// Half a multiprocessor's registers at most, so that it fits beside the products on either side.
template <int Size>
__global__ void __launch_bounds__(2 * Size, 2)
    delta_net_kernel(const __grid_constant__ DeltaArguments a) {
  __shared__ Stage<Size> stage;
  __shared__ SequenceSlice slice;
  release_next();
  if (threadIdx.x == 0) slice = a.slices[blockIdx.y];
  const float rate = a.net.decay_rate[blockIdx.x], bias = a.net.decay_bias[blockIdx.x];
  if (threadIdx.x < Size / 8) prefetch_l2(a.net.norm.weight + 8 * threadIdx.x);
  __syncthreads();
  const RecurrentView& state_view = slice.state_view;

  Matrix<Size> matrix;
  matrix.load(a.net.matrix(a.recurrent_layout, state_view, blockIdx.x), state_view.from == 0);
  Channels<Size> channels(a, state_view);

#pragma unroll 1
  for (int position = state_view.from;;) {
    if (position == state_view.to && position > 0) {
      matrix.store(a.net.matrix(a.recurrent_layout, state_view, blockIdx.x));
    }
    if (position == slice.position) await_previous();
    if (position == slice.position + slice.rows) return;
    const Run run{position, end_of_run(slice, position, kRun) - position,
                  position >= slice.position, slice.first_row + position - slice.position};

    const float gate = load_gate<Size>(a, state_view, run);
    if (run.fresh) {
      channels.load_fresh(run, stage);
      channels.prefetch(run.first_row + run.count, slice.first_row + slice.rows);
    } else {
      channels.load_logged(run, stage);
    }
    stage_gate(a, state_view, run, gate, rate, bias, stage);
    channels.activate(run, stage);
    __syncthreads();
    stage_scales(run, stage);
    __syncthreads();
    matrix.advance(run, stage);
    __syncthreads();
    if (run.fresh) {
      write_outputs(a, run, stage);
      __syncthreads();
    }
    position += run.count;
  }
}

class CudaRecurrentOps final : public RecurrentOps {
 public:
  explicit CudaRecurrentOps(Stream& stream) : stream_(stream) {}

  void delta_net(const Activations& in, const DeltaNet& net,
                 const RecurrentLayout& recurrent_layout, const ForwardBatch& batch,
                 Activations& out) override {
    const auto& [first, second, third, fourth] = net.projections;
    const Partials projected =
        multiply_split(stream_, in, batch.row_count, {first, second, third, fourth});
    launch(batch, {net, recurrent_layout, batch.slices, projected, view_of(out)});
  }

  void replay_log(const DeltaNet& net, const RecurrentLayout& recurrent_layout,
                  const ForwardBatch& batch) override {
    launch(batch, {net, recurrent_layout, batch.slices, {}, {}});
  }

 private:
  void launch(const ForwardBatch& batch, const DeltaArguments& arguments) {
    const int size = arguments.net.head_size;
    const auto kernel = size == 32   ? delta_net_kernel<32>
                        : size == 64 ? delta_net_kernel<64>
                                     : delta_net_kernel<128>;
    // Unless they fit beside the product's blocks, the first places to come free would take two
    // each, and those would run at half the speed.
    const dim3 grid(arguments.net.value_heads, batch.slice_count);
    const bool spread = stream_.latest().claims_registers &&
                        grid.x * grid.y <= stream_.device().multiProcessorCount;
    stream_.launch(kernel, {grid, 2 * size, 0, spread}, arguments);
  }

  Stream& stream_;
};

}  // namespace

std::unique_ptr<RecurrentOps> make_recurrent_ops(Stream& stream) {
  return std::make_unique<CudaRecurrentOps>(stream);
}

}  // namespace draftline::cuda
