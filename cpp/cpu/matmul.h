// Sets up matmuls, and spreads them over the threads one panel of the weight at a time.
#pragma once

#include <algorithm>

#include "cpu/activations.h"
#include "cpu/kernels.h"
#include "cpu/packed_weight.h"
#include "cpu/thread_pool.h"

namespace draftline::cpu {

inline const PackedWeight& packed(const Weight& weight) {
  return static_cast<const PackedWeight&>(weight);
}

inline float* overwrite(Activations& out) { return static_cast<HostActivations&>(out).overwrite(); }

// A matmul that is ready to run: its arguments and the kernel for its weight's type.
struct Matmul {
  MatmulArgs args{};
  decltype(TypeKernels::multiply) multiply = nullptr;
  int panels = 0;
  RowBlocks row_blocks;

  void operator()(int panel, int first_row, int rows) const {
    multiply(args, panel, first_row, rows);
  }
};

// `input` is rows in the format that the weight's type wants.
inline MatmulArgs matmul_args(const PackedWeight& weight, const std::byte* input, float* out,
                              Epilogue epilogue = Epilogue::Store) {
  return {
      .weights = weight.stripes(),
      .outputs = weight.outputs,
      .inputs = weight.inputs,
      .input = input,
      .input_stride = weight.kernels().format.row_bytes(weight.inputs),
      .out = out,
      .out_stride = static_cast<size_t>(weight.outputs),
      .epilogue = epilogue,
      .scale = 1,
      .weight_scale = weight.scale_of_row(0),
  };
}

// Quantizes `in` for the weight's type, unless that has been done.
inline Matmul prepare(ThreadPool& pool, const Activations& in, const Linear& linear, int rows,
                      float* out, Epilogue epilogue = Epilogue::Store) {
  const PackedWeight& weight = packed(*linear.weight);
  const auto& [format, multiply, row_blocks] = weight.kernels();
  const std::byte* input = static_cast<const HostActivations&>(in).read(format, rows, pool);
  MatmulArgs args = matmul_args(weight, input, out, epilogue);
  args.input_stride = format.row_bytes(in.width);
  args.bias = linear.bias;
  return {args, multiply, weight.panels(), row_blocks};
}

// Calls body(panel, first row, rows) until all are covered, in blocks sized for `matmul`'s input.
template <typename Body>
void for_each_panel(ThreadPool& pool, const Matmul& matmul, int panels, int rows,
                    const Body& body) {
  if (rows == 0) return;
  const int fit = static_cast<int>(matmul.row_blocks.bytes / matmul.args.input_stride);
  const int block =
      round_up(ceil_div(rows, ceil_div(rows, std::max(fit, 1))), matmul.row_blocks.unit);
  pool.for_each(panels * ceil_div(rows, block), [&](int index, int) {
    const int first_row = index / panels * block;
    body(index % panels, first_row, std::min(block, rows - first_row));
  });
}

// Runs matmuls of the same rows as one loop. An empty one is skipped.
inline void run_together(ThreadPool& pool, std::initializer_list<Matmul> matmuls, int rows) {
  int panels = 0;
  for (const Matmul& matmul : matmuls) panels += matmul.panels;
  const Matmul& largest = *std::ranges::max_element(matmuls, {}, &Matmul::panels);
  for_each_panel(pool, largest, panels, rows, [&](int panel, int first_row, int count) {
    const Matmul* matmul = matmuls.begin();
    for (; panel >= matmul->panels; ++matmul) panel -= matmul->panels;
    (*matmul)(panel, first_row, count);
  });
}

}  // namespace draftline::cpu
