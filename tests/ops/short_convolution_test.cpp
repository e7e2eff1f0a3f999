// Tests LFM2's gated short convolution.
#include <algorithm>
#include <cmath>

#include "checks.h"
#include "ops/recurrent.h"

namespace draftline::test {
namespace {

constexpr int kLength = 70;  // of each sequence
constexpr int kSequences = 3;
constexpr int kTaps = ShortConvolution::kTaps;

struct Layer {
  explicit Layer(int channels) : width(channels) {}

  int width;
  Random random{1};
  Matrix projection{DType::F16, 3 * width, width, random};
  Floats kernel = random.normals(static_cast<size_t>(width) * kTaps);
  Floats input = random.normals(static_cast<size_t>(width) * kSequences * kLength);
};

Estimate times(const Estimate& a, const Estimate& b) {
  return {a.value * b.value, a.bound * (std::abs(b.value) + b.bound) + b.bound * std::abs(a.value)};
}

Estimates reference(const TestDevice& device, const Layer& layer) {
  const Estimates projected = matmul_reference(device, layer.projection, layer.input, Input::Dense);
  Estimates out;
  for (int row = 0; row < kSequences * kLength; ++row) {
    for (int channel = 0; channel < layer.width; ++channel) {
      const auto part = [&](int of_row, int which) {
        return projected[(3 * of_row + which) * layer.width + channel];
      };
      Estimate sum;
      for (int back = 0; back < kTaps && back <= row % kLength; ++back) {
        const Estimate term = times({layer.kernel[(channel + 1) * kTaps - 1 - back]},
                                    times(part(row - back, 0), part(row - back, 2)));
        sum = {sum.value + term.value, sum.bound + term.bound + 1e-6 * std::abs(term.value)};
      }
      out.push_back(times(part(row, 1), sum));
    }
  }
  return out;
}

// Takes all sequences to their ends together, in slices of up to `longest` rows, and returns the
// outputs. A slice of at most `log_rows` rows ends in rejected drafts, which are not numbers. The
// logs start as NaN too, behind another layer's.
Floats run(Backend& backend, const Layer& layer, int longest, int log_rows) {
  const size_t width = layer.width;
  const auto weight = layer.projection.load(backend);
  const Buffer<float> kernel = to_device(backend, layer.kernel);
  const ShortConvolution convolution{layer.width, {weight.get()}, kernel.data()};
  RecurrentLayout layout = convolution.recurrent_layout();
  layout.input_offset = 32;
  const size_t slot_bytes = layout.input_offset + layout.input_bytes;
  const int slots = log_rows + layout.history;
  const Buffer<float> logs =
      to_device(backend, Floats(slot_bytes / sizeof(float) * slots * kSequences, NAN));
  const Buffer<SequenceSlice> device_slices(backend, kSequences);
  TestActivations in(backend, layer.width), out(backend, layer.width);

  Random random(2);
  Floats outputs(layer.input.size());
  int lengths[kSequences] = {}, stored_at[kSequences] = {};
  while (std::ranges::min(lengths) < kLength) {
    std::vector<SequenceSlice> slices;
    std::vector<std::pair<size_t, int>> kept;  // by slice: its place in `outputs`, and its rows
    Floats input;
    int total = 0;
    for (int s = 0; s < kSequences; ++s) {
      const int rows = std::min(1 + random.below(longest), kLength - lengths[s]);
      if (rows == 0) continue;
      const int count = rows <= log_rows ? random.below(rows + 1) : rows;
      const int to = std::max(stored_at[s], lengths[s] + rows - log_rows);
      auto* log = reinterpret_cast<std::byte*>(logs.data()) + slot_bytes * slots * s;
      slices.push_back(
          {nullptr, total, rows, lengths[s], {nullptr, log, slot_bytes, slots, stored_at[s], to}});
      kept.emplace_back(width * (s * kLength + lengths[s]), count);
      const float* right = &layer.input[kept.back().first];
      input.insert(input.end(), right, right + count * width);
      input.resize(width * (total += rows), NAN);
      lengths[s] += count;
      stored_at[s] = to;
    }
    backend.upload(device_slices.data(), slices.data(), std::span(slices).size_bytes());
    const ForwardBatch batch{total, static_cast<int>(slices.size()), total, nullptr,
                             device_slices.data()};
    backend.recurrent().short_convolution(in.write(input.data(), total), convolution, layout, batch,
                                          *out);
    const Floats got = out.read(total);
    for (size_t i = 0; i < slices.size(); ++i) {
      std::copy_n(&got[slices[i].first_row * width], kept[i].second * width,
                  &outputs[kept[i].first]);
    }
  }
  return outputs;
}

void test_short_convolution(const TestDevice& device, int width) {
  const Layer layer(width);
  const Floats singly = run(device.backend(), layer, 1, 0);
  expect_near("output", singly, reference(device, layer), width, 2 * device.epsilon());
  for (const auto& backend : device.backends) {
    for (const auto& [longest, log_rows] : {std::pair{kLength, 0}, {1, 1}, {12, 8}, {45, 32}}) {
      expect_same_bits(concat("slices of up to ", longest, " rows on ", backend->description()),
                       run(*backend, layer, longest, log_rows), singly, width);
    }
  }
}

void test_poison(const TestDevice& device) {
  constexpr int kPoisoned = kLength + 30;
  Layer layer(96);
  const Floats clean = run(device.backend(), layer, 20, 0);
  for (const float poison : kPoisons) {
    layer.input[kPoisoned * layer.width + 7] = poison;
    expect_poison_in(concat(poison), run(device.backend(), layer, 20, 0), clean,
                     kSequences * kLength,
                     [](int row) { return row >= kPoisoned && row < kPoisoned + kTaps; });
  }
}

}  // namespace

// On CUDA, the wider input makes the matmul use split-K.
void add_short_convolution_cases(Cases& cases) {
  for (const int width : {96, 544}) {
    cases.push_back({concat("short_convolution/", width),
                     [=](const TestDevice& d) { test_short_convolution(d, width); }});
  }
  cases.push_back({"poison/short_convolution", test_poison});
}

}  // namespace draftline::test
