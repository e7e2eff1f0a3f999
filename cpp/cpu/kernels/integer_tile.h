// The int8 matmul microkernel: a panel of quantized weights, [kPanel outputs][inputs], times kRows
// rows of quantized activations. Lanes are outputs and activations are broadcast, so nothing is
// summed across lanes, and a weight is unpacked once for all the rows. Integer sums are exact and
// each output adds its blocks in order, so the tile's height cannot change a bit.
//
// A run is the values that share one integer scale (quantize.h), a chunk is the values that are
// unrolled together (unpack.h), and a part is one vector's share of the panel's outputs. Gains are
// AVX2's integer scales of activations (isa/avx2_gains.h).
#pragma once

#include "cpu/kernels/levels.h"
#include "cpu/kernels/panel_reader.h"

namespace draftline::cpu {
namespace {

// A type whose codes index a lookup table of values, such as IQ4_NL (levels.h).
template <typename Type>
concept HasLookupTable = std::is_base_of_v<LevelBlock, Type>;

template <typename Type>
constexpr int kBlockValues = Type::Input::kValues;
template <HasLookupTable Type>
constexpr int kBlockValues<Type> = Type::kValues;

// An instance is the work on one block of activations.
template <typename Type, int kRows>
class IntegerTile {
 public:
  // This is tile `index` of the panel's `tiles`, and `out` is [kRows][kPanel].
  static void multiply(const MatmulArgs& args, const Levels& levels, int panel, int first_row,
                       int index, int tiles, float* out) {
    const unsigned blocks = args.inputs / kBlockValues<Type>;
    Reader reader(args.weights, panel, blocks, index, tiles);
    const size_t stride = args.input_stride;
    const std::byte* rows = args.input + first_row * stride;
    Floats sums[kRows][kParts] = {};
    const Words table = level_table(levels);
    for (size_t b = 0; b < blocks; ++b) {
      const std::byte* weights = reader.next();
      DRAFTLINE_NO_UNROLL
      for (size_t group = 0; group < kInputs; ++group) {
        const std::byte* input = rows + (b * kInputs + group) * sizeof(Input);
        IntegerTile{weights, group, table, input, stride}.add_block(reader, sums);
      }
    }
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float scale = HasLookupTable<Type> ? levels.step : 1;
      if constexpr (Input::kGains)
        scale *= IntegerTile{nullptr, 0, table, rows, stride}.row(r).scale;
      DRAFTLINE_UNROLL
      for (int p = 0; p < kParts; ++p) store(out + r * kPanel + p * kLanes, sums[r][p] * scale);
    }
  }

  // Adds one block's exact integer `totals`, however they were found, to the rows' sums.
  DRAFTLINE_INLINE static void add_totals(const std::byte* weights, const std::byte* input,
                                          size_t stride, Ints (&totals)[kRows][kParts],
                                          Floats (*sums)[kParts]) {
    IntegerTile{weights, 0, Words{}, input, stride}.scale_totals(0, totals, sums);
  }

  // Where in its block value `i` of a chunk is.
  DRAFTLINE_INLINE static size_t place(size_t chunk, size_t i) {
    if constexpr (requires { &Type::place; }) return Type::place(chunk, i);
    return chunk * kUnrolled + i;
  }

 private:
  using Input = typename Type::Input;
  using Reader = PanelReader<kPanel * Type::kBytes, kBlockValues<Type> / kGroup>;
  static constexpr size_t kInputs = kBlockValues<Type> / Input::kValues;  // to a block of weights
  static constexpr int kRun = Input::kRun;
  static constexpr int kUnrolled = std::min(Input::kValues, kChunk);
  // One row goes through small blocks so evenly that the hardware prefetches better unaided.
  static constexpr bool kPrefetch = kRows > 1 || kBlockValues<Type> > kGroup;
  static constexpr bool kRunScales = requires { &Type::run_scale; };
  static constexpr bool kHalfScales = requires { &Type::half_scale; };

  DRAFTLINE_INLINE IntegerTile(const std::byte* weights, size_t group, Words table,
                               const std::byte* input, size_t stride)
      : table_(table), weights_(weights), group_(group), input_(input), stride_(stride) {}

  DRAFTLINE_INLINE Type block(int part) const {
    if constexpr (HasLookupTable<Type>) {
      return {{{weights_, part}, group_}};
    } else {
      return {{weights_, part}};
    }
  }

  DRAFTLINE_INLINE Words codes_of(int part, size_t chunk, size_t i) const {
    if constexpr (HasLookupTable<Type>) {
      return look_up(table_, block(part).indices(i));
    } else {
      return block(part).codes(chunk, i);
    }
  }

  DRAFTLINE_INLINE Floats scale_of(int part, size_t run) const {
    if constexpr (kHalfScales) {
      return block(part).half_scale(run);
    } else {
      return block(part).scale();
    }
  }

  DRAFTLINE_INLINE const Input& row(int r) const {
    return *reinterpret_cast<const Input*>(input_ + r * stride_);
  }

  DRAFTLINE_INLINE void add_block(Reader& reader, Floats (&sums)[kRows][kParts]) {
    Ints factors[Input::kValues / kRun][kParts];
    DRAFTLINE_UNROLL
    for (int run = 0; run < Input::kValues / kRun; ++run) {
      DRAFTLINE_UNROLL
      for (int p = 0; p < kParts; ++p) {
        factors[run][p] = splat(kNarrowSums ? 0x00010001 : 1);
        if constexpr (kRunScales) factors[run][p] = block(p).run_scale(run * kRun);
      }
    }
    Ints totals[kRows][kParts] = {};
    DRAFTLINE_NO_UNROLL
    for (size_t chunk = 0; chunk < Input::kValues / kUnrolled; ++chunk) {
      DRAFTLINE_UNROLL
      for (int i = 0; i < kUnrolled; i += kRun) {
        if (kPrefetch && i % kGroup == 0) reader.prefetch();
        const size_t run = place(chunk, 0) / kRun + place(0, i) / kRun;
        add_run(chunk, i, run, factors[run], totals);
        if constexpr (kHalfScales) scale_totals(run, totals, sums);
        // Runs share words. Loading one again is free, and keeping it would cost a spill.
        if constexpr (Input::kValues > kRun && !Input::kGains) asm("" : "+r"(weights_));
      }
    }
    if constexpr (!kHalfScales) scale_totals(0, totals, sums);
  }

  DRAFTLINE_INLINE void add_run(size_t chunk, int begin, size_t run, const Ints (&factors)[kParts],
                                Ints (&totals)[kRows][kParts]) const {
    Ints sums[kRows][kParts];
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DRAFTLINE_UNROLL
      for (Ints& sum : sums[r]) sum = splat(Input::kZero == 0 ? 0 : row(r).starts[run]);
    }
    DRAFTLINE_UNROLL
    for (int quad = 0; quad < kRun / 4; ++quad) {
      // Values 16 apart may share their bytes, so they are taken together.
      const int i = begin + (kRun == 32 ? quad / 2 * 4 + quad % 2 * 16 : quad * 4);
      Words codes[kParts];
      DRAFTLINE_UNROLL
      for (int p = 0; p < kParts; ++p) codes[p] = codes_of(p, chunk, i);
      DRAFTLINE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int8_t* sixteen = row(r).codes + place(chunk, 0) + place(0, i / 16 * 16);
        DRAFTLINE_UNROLL
        for (int p = 0; p < kParts; ++p) {
          sums[r][p] = dot_bytes(sums[r][p], codes[p], sixteen, i % 16 / 4);
        }
      }
    }
    DRAFTLINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      DRAFTLINE_UNROLL
      for (int p = 0; p < kParts; ++p) {
        Ints factor = factors[p];
        if constexpr (Input::kGains) factor = splat(row(r).gains[run]);
        // Unsigned, since the codes of a row that holds a NaN are arbitrary, and may overflow.
        totals[r][p] = Ints(Words(totals[r][p]) + Words(widen(sums[r][p], factor)));
      }
    }
  }

  // Scales the integer totals, adds them to the float sums, and clears them.
  DRAFTLINE_INLINE void scale_totals(size_t run, Ints (&totals)[kRows][kParts],
                                     Floats (*__restrict sums)[kParts]) const {
    DRAFTLINE_UNROLL
    for (int p = 0; p < kParts; ++p) {
      [[maybe_unused]] const Type weights = block(p);
      const Floats scale = scale_of(p, run);
      DRAFTLINE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Floats& sum = sums[r][p];
        const Floats total = to_floats(totals[r][p]);
        totals[r][p] = Ints{};
        if constexpr (Input::kGains) {
          sum = fused(total, scale, sum);
        } else if constexpr (requires { &Type::minima; }) {
          const Floats offsets = to_floats(dot_minima(weights, row(r))) * weights.offset_scale();
          sum = fused(fused(total, scale, -offsets), splat(row(r).scale), sum);
        } else {
          sum = fused(total * scale, splat(row(r).scale), sum);
        }
        if constexpr (requires { weights.offset(); }) {
          sum = fused(weights.offset(), splat(row(r).sums), sum);
        }
      }
    }
  }

  // The sum over groups of each one's minimum times the sum of its activation codes.
  DRAFTLINE_INLINE static Ints dot_minima(Type weights, const Input& input) {
    Ints total{};
    DRAFTLINE_UNROLL
    for (int pair = 0; pair < Input::kValues / Input::kSummed / 2; ++pair) {
      const Words minima = weights.minima(pair / 2) >> (pair % 2 * 8) & 0x00ff00ff;
      total += dot_shorts(Ints(minima), splat(load<int32_t>(input.sums + 2 * pair)));
    }
    return total;
  }

  Words table_;
  const std::byte* weights_;
  size_t group_;
  const std::byte* input_;
  size_t stride_;
};

}  // namespace
}  // namespace draftline::cpu
