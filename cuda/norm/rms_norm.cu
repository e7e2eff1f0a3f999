// Kernels between the products: they finish one row of the residual stream and make it an input.
#include <algorithm>

#include "core/error.h"
#include "cuda/common/ptx.cuh"
#include "cuda/runtime/kernels.h"

namespace draftline::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kSweep = 8 * kMaxThreads;  // the columns of a block whose threads take an octet each
constexpr int kSandwichThreads = 384;

// Caps a kernel at 56 registers a thread if it has 512, and at 72 if it has 384. With more, the
// next product could not start on this multiprocessor until the row is done, and would finish late
// there.
#define DRAFTLINE_BESIDE_A_PRODUCT(threads) __launch_bounds__((threads) + 2 * kWarp, 2)

// The columns that a thread works on at a time: 16 bytes of halves.
struct Octet {
  float v[8];

  __device__ __forceinline__ static Octet load(const float* at) {
    const float4 a = reinterpret_cast<const float4*>(at)[0],
                 b = reinterpret_cast<const float4*>(at)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  __device__ __forceinline__ void store(float* at) const {
    reinterpret_cast<float4*>(at)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(at)[1] = {v[4], v[5], v[6], v[7]};
  }
  __device__ __forceinline__ float add_squares(float sum) const {
#pragma unroll
    for (const float value : v) sum = fmaf(value, value, sum);
    return sum;
  }
  // this += x * scale * weight
  __device__ __forceinline__ void add_scaled(const Octet& x, float scale, const Octet& weight) {
#pragma unroll
    for (int e = 0; e < 8; ++e) v[e] = fmaf(x.v[e] * scale, weight.v[e], v[e]);
  }
  __device__ __forceinline__ void store_scaled(uint16_t* at, float scale,
                                               const Octet& weight) const {
    const auto pair = [&](int i) {
      return saturated_pair(v[i] * scale * weight.v[i], v[i + 1] * scale * weight.v[i + 1]);
    };
    *reinterpret_cast<uint4*>(at) = {pair(0), pair(2), pair(4), pair(6)};
  }
  __device__ __forceinline__ void store_scaled(uint16_t* at, float scale) const {
    store_scaled(at, scale, {{1, 1, 1, 1, 1, 1, 1, 1}});
  }
};

// Depends on the width alone, as the order of the sum of squares must.
int threads_for(int width) { return std::min(round_up(width / 8, kWarp), kMaxThreads); }

// The loads of four splits are in flight together.
__device__ __forceinline__ void add_splits(const Partials& addends, int row, int column,
                                           Octet& sum) {
#pragma unroll 1
  for (int first = 0; first < addends.splits; first += 4) {
    Octet more[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < addends.splits) more[i] = Octet::load(addends.at(first + i, row, column));
    }
#pragma unroll
    for (int e = 0; e < 8; ++e)
      sum.v[e] += (more[0].v[e] + more[1].v[e]) + (more[2].v[e] + more[3].v[e]);
  }
}

// What a norm multiplies by, given each thread's sum of squares. `slots` serves only once.
__device__ __forceinline__ float inverse_rms(float squares, int width, const RmsNorm& norm,
                                             float* slots) {
  return rsqrtf(reduce_block(squares, slots, Sum{}) / width + norm.epsilon);
}

// A thread's share of a row, up to `Held` octets in registers. What lies past the end is zero.
template <int Held, int MostThreads = kMaxThreads>
struct Share {
  Octet octets[Held] = {};

  // Calls visit(index, column) for the octets within the row.
  template <typename Visit>
  __device__ __forceinline__ static void each(int width, Visit visit) {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      const int column = 8 * (static_cast<int>(threadIdx.x) + i * MostThreads);
      if (column < width) visit(i, column);
    }
  }
  __device__ __forceinline__ static void prefetch(const float* row, int width) {
    each(width, [&](int, int column) { prefetch_l2(row + column); });
  }
  __device__ __forceinline__ static Share load(const float* row, int width) {
    Share share;
    each(width, [&](int i, int column) { share[i] = Octet::load(row + column); });
    return share;
  }
  __device__ __forceinline__ static Share total(const Partials& addends, int row) {
    Share share;
    each(addends.columns, [&](int i, int column) { add_splits(addends, row, column, share[i]); });
    return share;
  }
  __device__ __forceinline__ Octet& operator[](int i) { return octets[i]; }
  __device__ __forceinline__ const Octet& operator[](int i) const { return octets[i]; }

  __device__ __forceinline__ float squares() const {
    float sum = 0;
#pragma unroll
    for (const Octet& octet : octets) sum = octet.add_squares(sum);
    return sum;
  }
  // this += norm(x). In both of these, the weights arrive while the block sums.
  __device__ __forceinline__ void add_normalized(const Share& x, int width, const RmsNorm& norm,
                                                 float* slots) {
    const Share weights = load(norm.weight, width);
    const float scale = inverse_rms(x.squares(), width, norm, slots);
#pragma unroll
    for (int i = 0; i < Held; ++i) octets[i].add_scaled(x[i], scale, weights[i]);
  }
  __device__ __forceinline__ void store_normalized(const RowsView& out, int row, int width,
                                                   const RmsNorm& norm, float* slots) const {
    const Share weights = load(norm.weight, width);
    const float scale = inverse_rms(squares(), width, norm, slots);
    each(width, [&](int i, int column) {
      octets[i].store_scaled(out.at(row, column), scale, weights[i]);
    });
  }
};

struct NormArguments {
  Partials addends;  // may have no splits
  const float* x;    // null for zeros
  float* sum;        // where x + addends goes, if there are any
  const int32_t* select;
  int width;
  RmsNorm norm;
  RowsView out;
  RowsView tap;  // gets the sum too, in a kernel that is Tapped
  int tap_column;
  float tap_scale;

  __device__ __forceinline__ size_t start(int row) const {
    return static_cast<size_t>(select ? select[row] : row) * width;
  }
  __device__ __forceinline__ Octet add(int row, size_t start, int column) const {
    Octet value = x ? Octet::load(x + start + column) : Octet{};
    add_splits(addends, row, column, value);
    if (sum) value.store(sum + start + column);
    return value;
  }
};

// Here and below, a block takes a row.
template <int Held, bool Tapped>
__global__ void DRAFTLINE_BESIDE_A_PRODUCT(kMaxThreads) norm_kernel(NormArguments a) {
  __shared__ float slots[kWarp];
  release_next();
  Share<Held>::prefetch(a.norm.weight, a.width);
  await_previous();
  const int row = blockIdx.x;
  const size_t start = a.start(row);
  Share<Held> x;
  Share<Held>::each(a.width, [&](int i, int column) { x[i] = a.add(row, start, column); });
  x.store_normalized(a.out, row, a.width, a.norm, slots);
  if constexpr (Tapped) {
    Share<Held>::each(a.width, [&](int i, int column) {
      x[i].store_scaled(a.tap.at(row, a.tap_column + column), a.tap_scale);
    });
  }
}

// For a row that registers cannot hold.
__global__ void DRAFTLINE_BESIDE_A_PRODUCT(kMaxThreads) wide_norm_kernel(NormArguments a) {
  __shared__ float slots[kWarp];
  release_next();
  await_previous();
  const int row = blockIdx.x, first = 8 * threadIdx.x;
  const size_t start = a.start(row);
  float squares = 0;
#pragma unroll 1
  for (int column = first; column < a.width; column += kSweep) {
    squares = a.add(row, start, column).add_squares(squares);
  }
  const float scale = inverse_rms(squares, a.width, a.norm, slots);
#pragma unroll 1
  for (int column = first; column < a.width; column += kSweep) {
    Octet::load((a.sum ? a.sum : a.x) + start + column)
        .store_scaled(a.out.at(row, column), scale, Octet::load(a.norm.weight + column));
  }
}

template <bool Tapped = false>
void launch_norm(Stream& stream, int rows, const NormArguments& a) {
  const auto kernel = a.width <= kSweep       ? norm_kernel<1, Tapped>
                      : a.width <= 2 * kSweep ? norm_kernel<2, Tapped>
                                              : wide_norm_kernel;
  stream.launch(kernel, {dim3(rows), threads_for(a.width)}, a);
}

struct SandwichArguments {
  Partials y;
  SandwichNorm sandwich;
  float* x;
  RmsNorm norm;
  RowsView out;
};

template <int Held, bool Parallel>
__global__ void DRAFTLINE_BESIDE_A_PRODUCT(kSandwichThreads) sandwich_kernel(SandwichArguments a) {
  using Values = Share<Held, kSandwichThreads>;
  __shared__ float slots[4][kWarp];
  release_next();
  const SandwichNorm& sandwich = a.sandwich;
  const int row = blockIdx.x, width = a.y.columns;
  Values::prefetch(sandwich.norm.weight, width);
  Values::prefetch(a.norm.weight, width);
  if constexpr (Parallel) {
    Values::prefetch(sandwich.own_norm.weight, width);
    Values::prefetch(sandwich.parallel_norm.weight, width);
  }
  await_previous();
  const size_t start = static_cast<size_t>(row) * width;

  Values y = Values::total(a.y, row);
  if constexpr (Parallel) {
    Values both;
    both.add_normalized(y, width, sandwich.own_norm, slots[2]);
    both.add_normalized(Values::load(sandwich.parallel + start, width), width,
                        sandwich.parallel_norm, slots[3]);
    y = both;
  }
  Values x = Values::load(a.x + start, width);
  x.add_normalized(y, width, sandwich.norm, slots[0]);
  Values::each(width, [&](int i, int column) {
#pragma unroll
    for (float& value : x[i].v) value *= sandwich.scale;
    x[i].store(a.x + start + column);
  });
  x.store_normalized(a.out, row, width, a.norm, slots[1]);
}

struct LayerInputArguments {
  Partials gates;
  float scale;
  PerLayerEmbedding input;
  RowsView out;
};

__global__ void DRAFTLINE_BESIDE_A_PRODUCT(kMaxThreads) layer_input_kernel(LayerInputArguments a) {
  __shared__ float slots[kWarp];
  release_next();
  const int row = blockIdx.x, width = a.gates.columns;
  Share<1>::prefetch(a.input.norm.weight, width);
  await_previous();
  const size_t start = static_cast<size_t>(row) * a.input.stride;
  Share<1> gates = Share<1>::total(a.gates, row);
  Share<1> input = Share<1>::load(a.input.embedded + start, width);
  input.add_normalized(Share<1>::load(a.input.projected + start, width), width, a.input.norm,
                       slots);
  Share<1>::each(width, [&](int i, int column) {
#pragma unroll
    for (float& gate : gates[i].v) {
      gate *= a.scale;
      gate /= 1 + expf(-gate * fmaf(kGelu.cubic * gate, gate, kGelu.slope));
    }
    gates[i].store_scaled(a.out.at(row, column), 1, input[i]);
  });
}

struct SuppressArguments {
  float* logits;
  int vocabulary;
  const int32_t* tokens;
  int count;
};

__global__ void suppress_kernel(SuppressArguments a) {
  release_next();
  await_previous();
  float* row = a.logits + size_t{blockIdx.x} * a.vocabulary;
  for (int i = threadIdx.x; i < a.count; i += blockDim.x) row[a.tokens[i]] = -INFINITY;
}

__global__ void clock_kernel(int64_t* nanoseconds) {
  release_next();
  await_previous();
  int64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  *nanoseconds = now;
}

struct TapArguments {
  const float* x;
  const int32_t* select;
  int width;
  float scale;
  RowsView out;
  int first_column;
};

__global__ void __launch_bounds__(kMaxThreads) tap_kernel(TapArguments a) {
  release_next();
  await_previous();
  const float* row =
      a.x + static_cast<size_t>(a.select ? a.select[blockIdx.x] : blockIdx.x) * a.width;
  for (int column = 8 * threadIdx.x; column < a.width; column += 8 * blockDim.x) {
    Octet::load(row + column).store_scaled(a.out.at(blockIdx.x, a.first_column + column), a.scale);
  }
}

void check_width(const char* what, int width, int most) {
  if (width > most) fail(Fault::Unsupported, what, " is ", width, " wide; CUDA supports ", most);
}

}  // namespace

void rms_norm(Stream& stream, const float* x, const int32_t* select, int rows, const RmsNorm& norm,
              Activations& out) {
  if (!norm.weight) {
    return stream.launch(tap_kernel, {dim3(rows), threads_for(out.width)},
                         {x, select, out.width, 1, view_of(out), 0});
  }
  launch_norm(stream, rows, {{}, x, nullptr, select, out.width, norm, view_of(out)});
}

void add_rms_norm(Stream& stream, const Partials& partials, bool accumulate, float* x,
                  const RmsNorm& norm, Activations& out) {
  launch_norm(stream, partials.rows,
              {partials, accumulate ? x : nullptr, x, nullptr, out.width, norm, view_of(out)});
}

void add_rms_norm_aux(Stream& stream, const Partials& partials, float* x, const RmsNorm& norm,
                      Activations& out, const AuxHiddenSlot& copy) {
  if (out.width > 2 * kSweep) {
    add_rms_norm(stream, partials, true, x, norm, out);
    return tap(stream, x, partials.rows, out.width, copy.scale, *copy.out, copy.column);
  }
  launch_norm<true>(stream, partials.rows,
                    {partials, x, x, nullptr, out.width, norm, view_of(out), view_of(*copy.out),
                     copy.column, copy.scale});
}

void add_sandwiched(Stream& stream, const Partials& partials, const SandwichNorm& sandwich,
                    float* x, const RmsNorm& norm, Activations& out) {
  check_width("a model that normalizes its sublayers' results", out.width, 16 * kSandwichThreads);
  const bool wide = out.width > 8 * kSandwichThreads;
  const auto single = wide ? sandwich_kernel<2, false> : sandwich_kernel<1, false>;
  const auto parallel = wide ? sandwich_kernel<2, true> : sandwich_kernel<1, true>;
  stream.launch(sandwich.parallel ? parallel : single,
                {dim3(partials.rows), std::min(threads_for(out.width), kSandwichThreads)},
                {partials, sandwich, x, norm, view_of(out)});
}

void gate_per_layer_embedding(Stream& stream, const Partials& gates, float scale,
                              const PerLayerEmbedding& input, Activations& out) {
  check_width("a layer's own embedding", out.width, kSweep);
  stream.launch(layer_input_kernel, {dim3(gates.rows), threads_for(out.width)},
                {gates, scale, input, view_of(out)});
}

void suppress(Stream& stream, float* logits, int rows, int vocabulary, const int32_t* tokens,
              int count) {
  stream.launch(suppress_kernel, {dim3(rows), 4 * kWarp}, {logits, vocabulary, tokens, count});
}

void read_clock(Stream& stream, int64_t* nanoseconds) {
  stream.launch(clock_kernel, {dim3(1), 1}, nanoseconds);
}

void store_activations(Stream& stream, const float* x, int rows, int width, float scale,
                       Activations& out, int column) {
  stream.launch(tap_kernel, {dim3(rows), threads_for(width)},
                {x, nullptr, width, scale, view_of(out), column});
}

}  // namespace draftline::cuda
