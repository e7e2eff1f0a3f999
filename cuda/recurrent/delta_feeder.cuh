// All of a Gated DeltaNet but the recurrence. Before it come the log, the convolution and the
// gates, and after it the RMSNorm and the output gate.
#pragma once

#include "cuda/norm/row.cuh"
#include "cuda/recurrent/delta_stage.cuh"

namespace draftline::cuda::delta {

inline constexpr int kHistory = DeltaNet::kTaps - 1;
static_assert(DeltaNet::kTaps == 4, "a channel's taps are one float4");

// Walks through one head's entries in the log, without a division for each.
class LogCursor {
 public:
  __device__ __forceinline__ LogCursor(const DeltaArguments& a, const RecurrentView& view,
                                       int position)
      : first_(a.net.logged(a.layout, view, blockIdx.x, 0)),
        stride_(view.slot_bytes / sizeof(float)),
        slots_(view.slots),
        slot_(position % slots_) {}

  __device__ __forceinline__ float* next() {
    float* at = first_ + static_cast<size_t>(slot_) * stride_;
    slot_ = slot_ + 1 < slots_ ? slot_ + 1 : 0;
    return at;
  }

  __device__ __forceinline__ LogCursor after(int positions) const {
    LogCursor later = *this;
#pragma unroll 1
    for (later.slot_ += positions; later.slot_ >= slots_;) later.slot_ -= slots_;
    return later;
  }

 private:
  float* first_;
  unsigned stride_, slots_, slot_;
};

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

// One team's work on each run. A thread has two neighbouring channels of q, k, v or z, which only
// it touches on their way to the stage. The team's last warp also has the gates, a lane for each.
template <int Size>
class RunFeeder {
 public:
  // `norm_weights` is shared memory for Size floats.
  __device__ __forceinline__ RunFeeder(const DeltaArguments& a, const SequenceSlice& slice,
                                       float* norm_weights)
      : a_(a),
        slice_(slice),
        norm_weights_(norm_weights),
        log_(a, slice.state_view, max(slice.state_view.from - kHistory, 0)),
        column_(computed_now(a.net.column(channel() / Size, blockIdx.x) + channel() % Size)),
        gate_column_(computed_now(a.net.gate_column(threadIdx.x % 2, blockIdx.x))),
        rate_(a.net.decay_rate[blockIdx.x]),
        bias_(a.net.decay_bias[blockIdx.x]),
        bound_factor_(output_bound_factor(a)) {
    if (member<Size>() < Size) norm_weights[member<Size>()] = a.net.norm.weight[member<Size>()];
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      history_[i] = {};
      if (slice.state_view.from - kHistory + i < 0) continue;
      float* logged = log_.next();
      if (convolved()) history_[i] = __ldcg(&as<float2>(logged + channel()));
    }
    const auto* taps = reinterpret_cast<const float4*>(a.net.convolution) + column_;
    taps_[0] = convolved() ? taps[0] : float4{};
    taps_[1] = convolved() ? taps[1] : float4{};
  }

  // Fills the stage with q, k, v, z and the scalars. Runs come in order, and a barrier must follow.
  __device__ __forceinline__ void prepare(const Run& run, Stage<Size>& stage) {
    // cp.async keeps all the loads in flight together, for which the registers have no room.
    run.is_new ? load_new(run, stage) : load_logged(run, stage);
    cp_async_wait_all();
    const int first_to_log = run.is_new ? slice_.state_view.to - kHistory - run.begin : kRun;
    if (has_gate(run)) finish_gate(run, first_to_log, stage);
    write_log(run, max(first_to_log, 0), stage);
    activate(run, stage);
    log_ = log_.after(run.count);
    synchronize();
    stage_scales(run, stage);
  }

  // A prompt's projections are too large to have stayed in L2. Sixteen threads share each cache
  // line of a row, so each of them prefetches that line for a different row after the run.
  __device__ __forceinline__ void prefetch_after(const Run& run) const {
    const int first = run.first_row + run.count, left = slice_.first_row + slice_.rows - first;
    const int row = member<Size>() % kRun, gate_row = member<Size>() / 2;
#pragma unroll 1
    for (int split = 0; run.is_new && left > 0 && split < a_.projected.splits; ++split) {
      if (row < left) prefetch_l2(a_.projected.at(split, first + row, column_));
      if (gate_row < min(left, kRun))
        prefetch_l2(a_.projected.at(split, first + gate_row, gate_column_));
    }
  }

  __device__ __forceinline__ void finish(const Run& run, Stage<Size>& stage) const {
    if (!run.is_new) return;
    using Lanes = RowLanes<Size>;
    const int r = Lanes::row(), column = Lanes::column();
    const float scale =
        inverse_rms(Lanes::squares(run, stage.outputs[r]), Size, a_.net.norm.epsilon);
    if (r < run.count) {
      const float bound = bound_factor_ * stage.input_bounds[r];
      const Vec8 normalized =
          Vec8::load(stage.outputs[r] + column) * scale * Vec8::load(norm_weights_ + column);
      (normalized * Vec8::load(stage.rows[r] + stage.kZ + column) * store_scale(bound))
          .store(a_.out, run.first_row + r, blockIdx.x * Size + column);
      if (blockIdx.x + column == 0) a_.out.bounds[run.first_row + r] = bound;
    }
    synchronize();
  }

 private:
  __device__ __forceinline__ static int channel() { return 2 * member<Size>(); }
  __device__ __forceinline__ static bool convolved() { return channel() < Stage<Size>::kZ; }
  __device__ __forceinline__ static float2& staged(Stage<Size>& stage, int r) {
    return as<float2>(stage.rows[r] + channel());
  }
  // Lane 2r has row r's b, and lane 2r + 1 its a.
  __device__ __forceinline__ static int gate() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ static bool has_gate(const Run& run) {
    return member<Size>() >= 2 * Size - kWarp && gate() < 2 * run.count;
  }
  __device__ __forceinline__ float& logged_gate() const {
    return log_.after(gate() / 2).next()[3 * Size + gate() % 2];
  }
  __device__ __forceinline__ static void synchronize() { bar_sync<1>(2 * Size / kWarp); }

  // No block sees a whole output row, so its bound comes from the weights: the normalized head is
  // at most sqrt(Size) times the norm's largest weight, and |SiLU(z)| is at most |z|. Returns the
  // factor that takes the input's L2 norm to that bound.
  __device__ __forceinline__ static float output_bound_factor(const DeltaArguments& a) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < Size; i += kWarp)
      largest = fmaxf(largest, fabsf(a.net.norm.weight[i + threadIdx.x % kWarp]));
    return warp_reduce(largest, Max{}) * sqrtf(Size) * a.z_norm;
  }

  __device__ __forceinline__ void load_logged(const Run& run, Stage<Size>& stage) const {
    if (has_gate(run)) cp_async_value(stage.gates[0][gate()], logged_gate());
    LogCursor log = log_;
#pragma unroll 1
    for (int r = 0; convolved() && r < run.count; ++r)
      cp_async_value(staged(stage, r), as<float2>(log.next() + channel()));
  }

  __device__ __forceinline__ void load_new(const Run& run, Stage<Size>& stage) const {
    const int pitch = a_.projected.columns, split_stride = a_.projected.rows * pitch;
    float* const first_row = a_.projected.values + run.first_row * pitch;
    float* channels = first_row + column_;
#pragma unroll 4
    for (int r = 0; r < run.count; ++r, channels += pitch)
      cp_async_value(staged(stage, r), as<float2>(channels));
    if (has_gate(run)) {
#pragma unroll 1
      for (int split = 0; split < a_.projected.splits; ++split) {
        cp_async_value(stage.gates[split][gate()],
                       first_row[split * split_stride + gate() / 2 * pitch + gate_column_]);
      }
    }
    if (member<Size>() < run.count)
      cp_async_value(stage.input_bounds[member<Size>()],
                     a_.input_bounds[run.first_row + member<Size>()]);

    // Further splits are added to the first.
    constexpr int kInFlight = 8;  // rows
#pragma unroll 1
    for (int split = 1; split < a_.projected.splits; ++split) {
#pragma unroll 1
      for (int first = 0; first < run.count; first += kInFlight) {
        float2 parts[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          parts[i] = as<float2>(
              first_row + (split * split_stride + min(first + i, run.count - 1) * pitch + column_));
        }
        if (first == 0) cp_async_wait_all();
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          staged(stage, first + i) = Sum{}(staged(stage, first + i), parts[i]);
      }
    }
  }

  __device__ __forceinline__ void finish_gate(const Run& run, int first_to_log,
                                              Stage<Size>& stage) const {
    float sum = 0;
#pragma unroll 1
    for (int split = 0; split < (run.is_new ? a_.projected.splits : 1); ++split)
      sum += stage.gates[split][gate()];
    if (gate() / 2 >= first_to_log) logged_gate() = sum;
    const float x = sum + bias_;
    const float decay = expf(rate_ * (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))));
    RowScalars& scalars = stage.scalars[gate() / 2];
    (gate() % 2 ? scalars.decay : scalars.beta) = gate() % 2 ? decay : sigmoid_approx(sum);
  }

  // Splits are added up from zero, which turns -0 into +0.
  __device__ __forceinline__ static float2 projected(Stage<Size>& stage, int r) {
    return Sum{}(float2{}, staged(stage, r));
  }

  __device__ __forceinline__ void write_log(const Run& run, int first, Stage<Size>& stage) const {
    if (first >= run.count || !convolved()) return;
    LogCursor log = log_.after(first);
#pragma unroll 1
    for (int r = first; r < run.count; ++r)
      __stcg(&as<float2>(log.next() + channel()), projected(stage, r));
  }

  // Convolves all but z, and applies SiLU.
  __device__ __forceinline__ void activate(const Run& run, Stage<Size>& stage) {
    const auto convolve = [](float4 taps, float a, float b, float c, float d) {
      return fmaf(taps.w, d, fmaf(taps.z, c, fmaf(taps.y, b, taps.x * a)));
    };
#pragma unroll 4
    for (int r = 0; r < run.count; ++r) {
      const float2 x = projected(stage, r);
      const float2 y =
          !convolved()
              ? x
              : float2{convolve(taps_[0], history_[0].x, history_[1].x, history_[2].x, x.x),
                       convolve(taps_[1], history_[0].y, history_[1].y, history_[2].y, x.y)};
      history_[0] = history_[1], history_[1] = history_[2], history_[2] = x;
      staged(stage, r) = {y.x * sigmoid_approx(y.x), y.y * sigmoid_approx(y.y)};
    }
  }

  const DeltaArguments& a_;
  const SequenceSlice& slice_;
  const float* norm_weights_;
  LogCursor log_;             // at the next run's first position
  int column_, gate_column_;  // among the projections' outputs
  float rate_, bias_, bound_factor_;
  float4 taps_[2];
  float2 history_[kHistory];  // the oldest first
};

}  // namespace draftline::cuda::delta
