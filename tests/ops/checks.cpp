#include "checks.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "quant/blocks.h"

namespace draftline::test {
namespace {

constexpr int kGroupings[] = {1, 9, 17, 2, 3, 5, 6, 7, 8, 16, 33, 70};
constexpr size_t kBriefGroupings = 3;

// Each value replaced by the largest magnitude in its block.
Floats block_maxima(std::span<const float> values, int block) {
  Floats maxima(values.size());
  for (size_t at = 0; at < values.size(); at += block) {
    float largest = 0;
    for (const float value : values.subspan(at, block))
      largest = std::max(largest, std::abs(value));
    std::fill_n(&maxima[at], block, largest);
  }
  return maxima;
}

}  // namespace

Estimates matmul_reference(const TestDevice& device, const Matrix& matrix,
                           std::span<const float> rows, Input input, const Floats& bias) {
  const size_t width = matrix.inputs;
  const bool quantized = !is_float(matrix.type);
  const bool bytes = quantized && !device.cuda;
  const int block = type_info(matrix.type).block_values;
  // A quantized weight may be a small difference of rounded terms as large as its neighbours.
  const Floats weight_sizes = block_maxima(matrix.values, quantized ? kGroup : 1);
  const Floats input_sizes = block_maxima(rows, block);

  Estimates results;
  std::vector<size_t> columns;
  for (size_t row = 0; row < rows.size(); row += width) {
    columns.clear();
    for (size_t i = 0; i < width; ++i) {
      if (rows[row + i] != 0) columns.push_back(i);
    }
    for (int output = 0; output < matrix.outputs; ++output) {
      double sum = 0;
      double terms = 0;  // the sum of their squared sizes
      double steps = 0;  // the sum of squares of weight times quantization step
      for (const size_t i : columns) {
        const double weight = matrix.values[output * width + i];
        const double term = double{weight_sizes[output * width + i]} * rows[row + i];
        const double step = weight * input_sizes[row + i] / 127;
        sum += weight * rows[row + i];
        terms += term * term;
        steps += step * step;
      }
      const double accumulation = 0x1p-22 * std::sqrt(static_cast<double>(columns.size()));
      double bound = (6 * device.epsilon() + accumulation) * std::sqrt(terms);
      // Rounding to a step errs by 0.29 steps, so this is ten deviations; AVX2's steps for Q8_0 can
      // be half as large again.
      if (bytes) bound += input == Input::Dense ? 3 * std::sqrt(steps) : 1e-3 * std::abs(sum);
      results.push_back({sum + (bias.empty() ? 0 : bias[output]), bound});
    }
  }
  return results;
}

void rms_norm(Estimates& x, const Floats& weight, double epsilon) {
  const size_t width = weight.size();
  for (size_t at = 0; at < x.size(); at += width) {
    double squares = 0;
    double bounds = 0;
    for (const auto& [value, bound] : std::span(x).subspan(at, width)) {
      squares += value * value / static_cast<double>(width);
      bounds += bound * bound / static_cast<double>(width);
    }
    const double scale = 1 / std::sqrt(squares + epsilon);
    const double scale_error = std::sqrt(bounds) * scale + 0x1p-20;
    for (size_t i = 0; i < width; ++i) {
      auto& [value, bound] = x[at + i];
      bound = (bound + std::abs(value) * scale_error) * scale * std::abs(weight[i]);
      value *= scale * weight[i];
    }
  }
}

Estimates exactly(const Floats& values) {
  Estimates estimates;
  for (const float value : values) estimates.push_back({value, 0});
  return estimates;
}

void expect_near(std::string_view what, const Floats& got, const Estimates& wanted, int width,
                 double epsilon) {
  expect(got.size() == wanted.size(), what, ": ", got.size(), " values, not ", wanted.size());
  for (size_t i = 0; i < got.size(); ++i) {
    const auto [value, bound] = wanted[i];
    // The last term is the spacing of the smallest fp16 values.
    const double allowed = bound + (std::abs(value) + bound) * epsilon + 0x1p-24;
    expect(std::abs(got[i] - value) <= allowed, what, ": row ", i / width, ", column ", i % width,
           " is ", got[i], ", not ", value, " within ", allowed);
  }
}

void expect_same_bits(std::string_view what, std::span<const float> got,
                      std::span<const float> wanted, size_t width) {
  expect(got.size() == wanted.size(), what, ": ", got.size(), " values, not ", wanted.size());
  const auto [a, b] = std::ranges::mismatch(got, wanted, {}, bits_of, bits_of);
  if (a == got.end()) return;
  const size_t i = a - got.begin();
  expect(false, what, ": row ", i / width, ", column ", i % width, " is ", std::setprecision(9), *a,
         ", not ", *b);
}

void expect_poison_in(std::string_view what, const Floats& got, const Floats& clean, int rows,
                      const std::function<bool(int row)>& affected) {
  const auto finite = [](float value) { return std::isfinite(value); };
  expect(got.size() == clean.size() && std::ranges::all_of(clean, finite), what,
         ": the clean run is unusable");
  const size_t width = got.size() / rows;
  for (int row = 0; row < rows; ++row) {
    const auto own = std::span(got).subspan(row * width, width);
    if (affected(row)) {
      expect(!std::ranges::all_of(own, finite), what, ": row ", row, " hides the poison");
    } else {
      expect_same_bits(concat(what, ", unaffected row ", row), own,
                       std::span(clean).subspan(row * width, width), width);
    }
  }
}

void unscale_rows(Floats& got, Estimates& wanted, const std::vector<double>& factors) {
  const size_t width = got.size() / factors.size();
  for (size_t i = 0; i < got.size(); ++i) {
    const double factor = factors[i / width];
    got[i] = static_cast<float>(got[i] / factor);
    wanted[i] = {wanted[i].value / factor, wanted[i].bound / factor};
  }
}

Floats expect_invariant(const TestDevice& device, int rows,
                        const std::function<RowOp(Backend&)>& prepare) {
  Floats alone;
  for (const auto& backend : device.backends) {
    const RowOp op = prepare(*backend);
    const int together = device.brief ? rows : 1;
    for (int row = 0; row < rows && backend == device.backends.front(); row += together) {
      const Floats result = op(row, together);
      alone.insert(alone.end(), result.begin(), result.end());
    }
    const size_t width = alone.size() / rows;
    const auto check = [&](int count) {
      const int first = 7 * count % (rows - count + 1);
      expect_same_bits(concat(count, " rows from ", first, " on ", backend->description(),
                              " against one by one"),
                       op(first, count), std::span(alone).subspan(first * width, count * width),
                       width);
    };
    if (!device.brief) check(rows);
    for (const int count :
         std::span(kGroupings).first(device.brief ? kBriefGroupings : std::size(kGroupings))) {
      if (count < rows) check(count);
    }
  }
  return alone;
}

}  // namespace draftline::test
