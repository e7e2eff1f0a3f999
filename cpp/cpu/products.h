// Matrix products, spread over the threads a panel at a time.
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

// A matrix product that is ready to run.
struct Job {
  Product product{};
  decltype(TypeKernels::multiply) multiply = nullptr;
  int panels = 0;

  void operator()(int panel, int first_row, int rows) const {
    multiply(product, panel, first_row, rows);
  }
};

// `input` is rows in the format that the weight's type wants.
inline Product product_of(const PackedWeight& weight, const std::byte* input, float* out,
                          Combine combine = Combine::Store) {
  return {
      .weights = weight.stripes(),
      .outputs = weight.outputs,
      .inputs = weight.inputs,
      .input = input,
      .input_stride = weight.kernels().format.row_bytes(weight.inputs),
      .out = out,
      .out_stride = static_cast<size_t>(weight.outputs),
      .combine = combine,
      .scale = 1,
  };
}

// Quantizes `in` for the weight's type, unless that has been done.
inline Job prepare(ThreadPool& pool, const Activations& in, const Linear& linear, int rows,
                   float* out, Combine combine = Combine::Store) {
  const PackedWeight& weight = packed(*linear.weight);
  const auto& [format, multiply] = weight.kernels();
  const std::byte* input = static_cast<const HostActivations&>(in).read(format, rows, pool);
  Product product = product_of(weight, input, out, combine);
  product.input_stride = format.row_bytes(in.width);
  product.bias = linear.bias;
  return {product, multiply, weight.panels()};
}

// Calls body(panel, first row, rows) until all are covered, in blocks sized for `job`'s input.
template <typename Body>
void for_each_panel(ThreadPool& pool, const Job& job, int panels, int rows, const Body& body) {
  // Every panel meets this many bytes of activations, which stay in the L2 cache, before any meets
  // the next rows.
  constexpr size_t kRowBlockBytes = size_t{256} << 10;
  constexpr int kRowBlockUnit = 24;  // whole register tiles on every instruction set
  if (rows == 0) return;
  const int fit = static_cast<int>(kRowBlockBytes / job.product.input_stride);
  const int block = round_up(ceil_div(rows, ceil_div(rows, std::max(fit, 1))), kRowBlockUnit);
  pool.for_each(panels * ceil_div(rows, block), [&](int index, int) {
    const int first_row = index / panels * block;
    body(index % panels, first_row, std::min(block, rows - first_row));
  });
}

// Runs products of the same rows as one loop. An empty job is skipped.
inline void run_together(ThreadPool& pool, std::initializer_list<Job> jobs, int rows) {
  int panels = 0;
  for (const Job& job : jobs) panels += job.panels;
  const Job& largest = *std::ranges::max_element(jobs, {}, &Job::panels);
  for_each_panel(pool, largest, panels, rows, [&](int panel, int first_row, int count) {
    const Job* job = jobs.begin();
    for (; panel >= job->panels; ++job) panel -= job->panels;
    (*job)(panel, first_row, count);
  });
}

}  // namespace draftline::cpu
