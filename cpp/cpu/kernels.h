// What the back end asks of an instruction set. Kernels run on one thread and allocate nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/dtype.h"
#include "cpu/delta_head.h"
#include "ops/backend.h"

namespace draftline::cpu {

// Matrices are stored in panels of this many interleaved rows, so that a vector's lanes are
// outputs.
inline constexpr int kPanel = 16;

// A matrix's blocks, counted through panel after panel, are dealt in turn to this many stripes. A
// core's hardware prefetchers draw far more bandwidth from several streams than from one.
inline constexpr int kStripes = 4;

struct Stripes {
  std::byte* data;
  size_t stripe_bytes;

  std::byte* block(size_t index, size_t block_bytes) const {
    return data + index % kStripes * stripe_bytes + index / kStripes * block_bytes;
  }
};

// How a tensor type wants its activations. Float types have no `quantize`.
struct InputFormat {
  void (*quantize)(const float* row, int width, std::byte* out);
  int block_values;
  int block_bytes;

  size_t row_bytes(int width) const {
    return static_cast<size_t>(width / block_values) * block_bytes;
  }
};

// What a matmul does with y = scale * (weight_scale * (weights . input) + bias).
enum class Epilogue {
  Store,  // out = y
  Add,    // out += y
  Gate,   // out = gating(out, y)
  Cap,    // out = softcap * tanh(y / softcap)
};

struct MatmulArgs {
  Stripes weights;
  int outputs;
  int inputs;
  const std::byte* input;
  size_t input_stride;  // in bytes
  const float* bias;
  float* out;
  size_t out_stride;
  Epilogue epilogue;
  float scale;
  float weight_scale;
  float softcap;
  GluActivation gating;
  int first_output;  // the one that goes to out[0]
};

// Many rows go in blocks, which stay in the L2 cache while every panel reads them.
struct RowBlocks {
  size_t bytes = size_t{256} << 10;
  int unit = 24;  // whole register tiles on every instruction set
};

struct TypeKernels {
  InputFormat format;
  void (*multiply)(const MatmulArgs& args, int panel, int first_row, int rows);
  RowBlocks row_blocks;
};

// One head's part of a cache page: its keys, its values, and for KvType::Q8 the keys' scales and
// the values'. Keys and values are both in panels: keys give a lane to each position, and values
// give a lane to each dimension. All offsets are in bytes from the start of the page.
struct HeadPage {
  HeadPage(const Attention& attention, int head)
      : size(attention.head_size),
        element_bytes(attention.kv_type == KvType::Q8 ? 1 : 2),
        keys(size_t{2} * head * kPageSize * attention.head_bytes()),
        values(keys + element_bytes * kPageSize * size),
        scales(values + element_bytes * kPageSize * size) {}

  size_t key(int slot, int dimension) const {
    return keys + element_bytes * ((slot / kPanel * size + dimension) * kPanel + slot % kPanel);
  }
  size_t value(int slot, int dimension) const {
    return values +
           element_bytes * ((dimension / kPanel * kPageSize + slot) * kPanel + dimension % kPanel);
  }
  size_t key_scale(int slot) const { return scales + sizeof(uint16_t) * slot; }
  size_t value_scale(int slot) const { return key_scale(kPageSize + slot); }

  int size;
  size_t element_bytes, keys, values, scales;
};

inline constexpr uint16_t kFp16Nan = 0x7e00;
inline constexpr uint16_t kBf16Nan = 0x7fc0;

inline constexpr int kSpan = 2 * kPageSize;  // softmax is split at multiples of this position
inline constexpr int kMaxQueries = 36;

// Queries of one sequence that share a KV head. Both key bounds ascend.
struct QueryTile {
  const Attention* attention;
  PageTable pages;
  int kv_head;
  int count;
  float scale;
  const float* q[kMaxQueries];  // rotated as the keys are
  float* out[kMaxQueries];
  int first_key[kMaxQueries];
  int last_key[kMaxQueries];
  const float* sinks[kMaxQueries];  // null for a query without one
};

// The online softmax of one query over some keys: head_size weighted sums, the row max and the sum
// of the weights, padded to a cache line.
constexpr size_t partial_floats(int head_size) { return head_size + kPanel; }

struct Kernels {
  // Whether the byte product takes unsigned weights, so that Q8_0 must be stored plus 128.
  bool unsigned_weights;
  // Whether F16 and BF16 rows are interleaved two values at a time, instead of one.
  bool paired_columns;
  TypeKernels (*for_type)(DType type);

  // `width` is a multiple of 16 in these, and `out` may be `x`.
  void (*rms_norm)(const float* x, int width, const RmsNorm& norm, float* out);
  // Returns whether every result is finite.
  bool (*to_fp16)(const float* x, int width, uint16_t* out);
  // The Walsh-Hadamard transform, in blocks of hadamard_block(width). It
  // keeps dot products, and is its own inverse.
  void (*hadamard)(const float* x, int width, float* out);
  // hadamard(x) is about codes * scale. Returns whether x is within fp16's range.
  bool (*to_q8)(const float* x, int width, int8_t* codes, uint16_t* bf16_scale);

  // Writes tile.count partials over positions span * kSpan onwards.
  void (*attend_span)(const QueryTile& tile, int span, float* partials);
  // Folds the next span's partials into those of the spans before it.
  void (*merge_spans)(const QueryTile& tile, const float* next, float* partials);
  void (*finish_attention)(const QueryTile& tile, const float* partials);

  // Whether no value is NaN or plus infinity.
  bool (*below_infinity)(const float* x, int count);
  // The first index of the greatest value that is not NaN, or 0.
  int (*argmax)(const float* x, int count);
  // The first index from `begin` whose value is at least `bar`, or `count`.
  int (*find_at_least)(const float* x, int begin, int count, float bar);
  // bounds >= tempered(x) + the token's Gumbel noise under `key`
  void (*bound_scores)(const float* x, int count, float best, float temperature, uint64_t key,
                       float* bounds);
  // weights = exp(tempered(x)), with 0 for NaN. Returns their sum.
  double (*softmax_weights)(const float* x, int count, float best, float temperature,
                            float* weights);

  void (*run_delta_head)(const DeltaHead& head);
};

// Throws unless `isa` is one of available_isas().
const Kernels& kernels_for(const std::string& isa);

}  // namespace draftline::cpu
