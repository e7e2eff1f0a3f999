// Random inputs, the same on every platform, and the ways to get them in and out of a back end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace draftline::test {

using Floats = std::vector<float>;

// Joins matrices of `rows` rows each into one wider matrix, and cuts a part back out.
Floats side_by_side(const std::vector<Floats>& parts, int rows);
Floats columns(const Floats& matrix, int width, int first, int count);

class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  uint64_t bits() { return mix_counter(seed_, count_++); }
  int below(int limit) { return static_cast<int>(bits() % limit); }
  // Bell-shaped, with a standard deviation of 1.
  float normal();
  Floats normals(size_t count, float deviation = 1, float mean = 0);

  // Rows of many magnitudes, with outliers and the odd group of zeros.
  Floats dense_rows(int rows, int width);
  // Rows that every format holds almost exactly: row r is 1 or -1 in the columns that equal r
  // modulo `stride`, which is at least 32, and 0 elsewhere.
  Floats probe_rows(int rows, int width, int stride);

 private:
  uint64_t seed_;
  uint64_t count_ = 0;
};

// A weight matrix as a file would hold it, with what its bytes mean.
struct Matrix {
  // Every code and integer scale is random, or every byte of them is `fill`.
  Matrix(DType dtype, int rows, int columns, Random& random, int fill = -1);
  Matrix(int rows, int columns, const Floats& floats);

  // Gives the tensor a scale, which multiplies `values` and leaves the bytes alone.
  void set_scale(float factor) {
    scales = {factor};
    for (float& value : values) value *= factor;
  }
  Tensor tensor() const;
  std::unique_ptr<Weight> load(Backend& backend) const { return backend.load(tensor()); }

  DType type;
  int outputs;
  int inputs;
  std::vector<std::byte> bytes;
  Floats values, scales;
};

template <typename T>
Buffer<T> to_device(Backend& backend, const std::vector<T>& values) {
  return values.empty() ? Buffer<T>() : Buffer<T>(backend, std::span<const T>(values));
}

template <typename T>
std::vector<T> to_host(Backend& backend, const Buffer<T>& buffer, size_t count) {
  const auto* values = static_cast<const T*>(backend.fetch(buffer.data(), count * sizeof(T)));
  return {values, values + count};
}

// Activations, written with store_activations and read through an identity matrix.
class TestActivations {
 public:
  TestActivations(Backend& backend, int width);

  Activations& operator*() const { return *activations_; }
  Activations& write(const float* host, int rows);
  Floats read(int rows);

 private:
  Backend& backend_;
  int width_;
  std::unique_ptr<Activations> activations_;
  Buffer<float> floats_;
  std::unique_ptr<Weight> identity_;
};

}  // namespace draftline::test
