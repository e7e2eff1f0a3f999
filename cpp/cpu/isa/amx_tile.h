// The matmul of many rows by a panel of K-quant weights, on Intel's tile registers (AMX).
//
// A block's integer total is the sum of activation * (code - zero) * run scale. The last two
// factors make a 16-bit weight, whose low and high bytes are multiplied as two matrices of bytes.
// The total is exact, and is scaled by kernels/integer_tile.h, so the bits are those of AVX-512.
#pragma once

#include "cpu/kernels/matmul.h"

namespace draftline::cpu {
namespace {

constexpr int kTileRows = 16, kTileBytes = 64;
constexpr int kAmxRows = 2 * kTileRows;  // that share each load of the weights
constexpr int kMaxAmxRows = 256;         // that share each unpacking of them

// All eight tiles are 16 rows of 64 bytes.
struct alignas(kCacheLine) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15]{};
  uint16_t row_bytes[16]{64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16]{16, 16, 16, 16, 16, 16, 16, 16};
};

// GCC's tile intrinsics do not say that they read memory.
DRAFTLINE_INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

template <typename Type>
class AmxTile {
 public:
  // `rows` is a multiple of kAmxRows, and `sums` is [rows][kPanel].
  static void multiply(const MatmulArgs& args, int panel, int first_row, int rows,
                       Floats (*sums)[1]) {
    const unsigned blocks = args.inputs / kValues;
    PanelReader<kPanel * Type::kBytes, kValues / kGroup> reader(args.weights, panel, blocks, 0, 1);
    const size_t stride = args.input_stride;
    std::memset(sums, 0, rows * sizeof *sums);
    for (size_t b = 0; b < blocks; ++b) {
      const std::byte* weights = reader.next();
      for (int group = 0; group < kValues / kGroup; ++group) reader.prefetch();
      const std::byte* input = args.input + first_row * stride + b * sizeof(Input);
      Bytes bytes;
      unpack({{weights, 0}}, bytes);
      // The tiles multiply the next rows while the vector units scale these.
      multiply_block(bytes, input, stride);
      for (int row = 0; row < rows; row += kAmxRows, input += kAmxRows * stride) {
        Ints low[kAmxRows], high[kAmxRows];
        _tile_stored(0, low, kTileBytes);
        _tile_stored(1, high, kTileBytes);
        _tile_stored(2, low + kTileRows, kTileBytes);
        _tile_stored(3, high + kTileRows, kTileBytes);
        if (row + kAmxRows < rows) multiply_block(bytes, input + kAmxRows * stride, stride);
        for (int first = 0; first < kAmxRows; first += kIntegerTileRows) {
          Ints totals[kIntegerTileRows][1];
          DRAFTLINE_UNROLL
          for (int r = 0; r < kIntegerTileRows; ++r) {
            totals[r][0] = Ints(Words(low[first + r]) + (Words(high[first + r]) << 8));
          }
          IntegerTile<Type, kIntegerTileRows>::add_totals(weights, input + first * stride, stride,
                                                          totals, sums + row + first);
        }
      }
    }
  }

 private:
  using Input = typename Type::Input;
  static constexpr int kValues = Input::kValues;

  // A word for every four inputs, as tiles want their second operand. `high` is signed.
  struct Bytes {
    Words low[kValues / 4], high[kValues / 4];
  };

  DRAFTLINE_INLINE static void unpack(Type block, Bytes& bytes) {
    constexpr __mmask64 kOddBytes = 0xaaaaaaaaaaaaaaaa;
    DRAFTLINE_UNROLL
    for (size_t chunk = 0; chunk < kValues / kChunk; ++chunk) {
      DRAFTLINE_UNROLL
      for (size_t i = 0; i < kChunk; i += 4) {
        const size_t at = IntegerTile<Type, 1>::place(chunk, i);
        // Each 16-bit product takes one of its two codes, times the scale.
        const Words scale =
            (Words(block.run_scale(at / Input::kRun * Input::kRun)) & 0xff) * 0x00010001;
        const auto codes = __m512i(block.codes(chunk, i));
        const __m512i zero = _mm512_maddubs_epi16(_mm512_set1_epi8(Input::kZero), __m512i(scale));
        const __m512i even = _mm512_sub_epi16(_mm512_maddubs_epi16(codes, __m512i(scale)), zero);
        const __m512i odd =
            _mm512_sub_epi16(_mm512_maddubs_epi16(codes, __m512i(scale << 8)), zero);
        bytes.low[at / 4] =
            Words(_mm512_mask_blend_epi8(kOddBytes, even, _mm512_slli_epi16(odd, 8)));
        bytes.high[at / 4] =
            Words(_mm512_mask_blend_epi8(kOddBytes, _mm512_srli_epi16(even, 8), odd));
      }
    }
  }

  // Tiles 0 and 1 get the first 16 rows times the low and the high bytes, and 2 and 3 the others.
  DRAFTLINE_INLINE static void multiply_block(const Bytes& bytes, const std::byte* input,
                                              size_t stride) {
    compiler_barrier();
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    DRAFTLINE_UNROLL
    for (int at = 0; at < kValues; at += kTileBytes) {
      _tile_stream_loadd(4, input + at, stride);
      _tile_loadd(6, bytes.low + at / 4, kTileBytes);
      _tile_dpbsud(0, 4, 6);
      _tile_loadd(7, bytes.high + at / 4, kTileBytes);
      _tile_dpbssd(1, 4, 7);
      _tile_stream_loadd(5, input + kTileRows * stride + at, stride);
      _tile_dpbsud(2, 5, 6);
      _tile_dpbssd(3, 5, 7);
    }
    compiler_barrier();
  }
};

// Rows that do not fill the tiles go to the AVX-512 kernel.
template <typename Type>
void multiply_panel_amx(const MatmulArgs& args, int panel, int first_row, int rows) {
  if (rows >= kAmxRows) {
    static constexpr TileConfig kConfig;
    _tile_loadconfig(&kConfig);
    while (rows >= kAmxRows) {
      Floats sums[kMaxAmxRows][1];
      const int count = std::min(rows - rows % kAmxRows, kMaxAmxRows);
      AmxTile<Type>::multiply(args, panel, first_row, count, sums);
      kFinishers[static_cast<int>(args.epilogue)](args, reinterpret_cast<const float*>(sums), panel,
                                                  first_row, count);
      first_row += count;
      rows -= count;
    }
    _tile_release();
  }
  if (rows > 0) multiply_panel<Type, DType::F32>(args, panel, first_row, rows);
}

template <typename Type>
TypeKernels amx_kernels_of() {
  // Processors with AMX have 2 MB of L2 cache for each core.
  return {kernels_of<Type>().format,
          multiply_panel_amx<Type>,
          {.bytes = size_t{1} << 20, .unit = kAmxRows}};
}

// The other types have a float scale for every 32 values or fewer, too few for a tile.
inline TypeKernels amx_for_type(DType type) {
  switch (type) {
    case DType::Q2_K:
    case DType::TQ1_0:
    case DType::TQ2_0:
      return amx_kernels_of<Q2_K>();
    case DType::Q3_K:
      return amx_kernels_of<Q3_K>();
    case DType::Q4_K:
      return amx_kernels_of<WithMinima<false>>();
    case DType::Q5_K:
      return amx_kernels_of<WithMinima<true>>();
    case DType::Q6_K:
      return amx_kernels_of<Q6_K>();
    default:
      return for_type(type);
  }
}

}  // namespace
}  // namespace draftline::cpu
