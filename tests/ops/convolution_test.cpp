// Tests DFlash2's convolutions: convolve_input and convolve_output.
#include <cmath>

#include "checks.h"
#include "ops/drafting.h"

namespace draftline::test {
namespace {

struct Shape {
  int width, taps, group, block;
};

// sum += one side's convolution of y
void add_reference(const Shape& shape, int side, const Floats& base, const Estimates& deltas,
                   const Estimates& y, Estimates& sum) {
  const auto [width, taps, group, block] = shape;
  for (int i = 0; i < std::ssize(sum); ++i) {
    const int row = i / width, column = i % width;
    for (int tap = 0; tap < taps && tap <= row % block; ++tap) {
      const Estimate delta =
          deltas[((row * 2 + side) * taps + tap) * width / group + column / group];
      const Estimate value = y[i - tap * width];
      const double weight = base[(side * taps + tap) * width + column] + delta.value;
      sum[i].value += weight * value.value;
      sum[i].bound += std::abs(weight) * value.bound + std::abs(value.value) * delta.bound + 1e-5;
    }
  }
}

void test_convolution(const TestDevice& device, const Shape& shape) {
  constexpr int kBlocks = 7, kInner = 416;
  const int width = shape.width, block = shape.block, rows = kBlocks * block;
  const int outputs = 2 * shape.taps * width / shape.group;
  Random random(1);
  const Matrix projection(outputs, width, random.normals(outputs * width, 1 / std::sqrt(width)));
  const Matrix down(width, kInner, random.normals(width * kInner, 1 / std::sqrt(kInner)));
  const Floats base = random.normals(2 * shape.taps * width), bias = random.normals(width);
  const Floats input = random.normals(rows * width), inner = random.normals(rows * kInner);
  const Floats stream = random.normals(rows * width);

  // Whole blocks are what must be invariant. Each gives its convolved input, then its stream.
  const int size = block * width;
  const Floats got = expect_invariant(device, kBlocks, [&](Backend& backend) -> RowOp {
    struct State {
      std::unique_ptr<Weight> projection, down;
      Buffer<float> base, bias, deltas, x;
      TestActivations in, inner, out;
    };
    const std::shared_ptr<State> s(
        new State{projection.load(backend), down.load(backend), to_device(backend, base),
                  to_device(backend, bias), Buffer<float>(backend, rows * outputs),
                  to_device(backend, stream), TestActivations(backend, width),
                  TestActivations(backend, kInner), TestActivations(backend, width)});
    return [&, s](int first, int count) {
      const Convolution convolution{s->projection.get(), s->base.data(), shape.taps, shape.group,
                                    s->deltas.data()};
      const int n = count * block;
      backend.upload(s->x.data(), &stream[first * size], sizeof(float) * count * size);
      backend.drafting().convolve_input(s->in.write(&input[first * size], n), convolution, n, block,
                                        *s->out);
      backend.drafting().convolve_output(s->inner.write(&inner[first * block * kInner], n),
                                         {s->down.get(), s->bias.data()}, convolution, n, block,
                                         s->x.data());
      return side_by_side({s->out.read(n), to_host(backend, s->x, count * size)}, count);
    };
  });

  const Estimates deltas = matmul_reference(device, projection, input, Input::Dense);
  Estimates rounded = exactly(input), convolved(input.size()), sum = exactly(stream);
  for (Estimate& each : rounded) each.bound = device.epsilon() * std::abs(each.value);
  add_reference(shape, 0, base, deltas, rounded, convolved);
  add_reference(shape, 1, base, deltas, matmul_reference(device, down, inner, Input::Dense, bias),
                sum);
  expect_near("input", columns(got, 2 * size, 0, size), convolved, width, 2 * device.epsilon());
  expect_near("stream", columns(got, 2 * size, size, size), sum, width, device.epsilon());
}

}  // namespace

// Three taps tell the side axis from the tap axis, and blocks of 5 and 6 a remainder from a mask.
void add_convolution_cases(Cases& cases) {
  for (const Shape shape : {Shape{96, 3, 8, 5}, {544, 2, 16, 16}, {32, 8, 32, 6}, {64, 1, 1, 2}}) {
    cases.push_back({concat("heads/convolution/", shape.width),
                     [=](const TestDevice& d) { test_convolution(d, shape); }});
  }
}

}  // namespace draftline::test
