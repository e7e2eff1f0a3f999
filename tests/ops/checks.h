// The two things asked of every op: it is near a double-precision reference, and it is invariant.
#pragma once

#include <cmath>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "data.h"
#include "harness.h"

namespace draftline::test {

// A true value, and how far a back end's arithmetic may stray from it.
struct Estimate {
  double value = 0;
  double bound = 0;
};
using Estimates = std::vector<Estimate>;

// The errors of dense rows are bounded as a random sum, which could hide one wrong weight among
// thousands. Probe rows pick out a few weights at a time, and could not.
enum class Input { Dense, Probe };

// rows * matrix^T + bias. `bias` may be empty.
Estimates matmul_reference(const TestDevice& device, const Matrix& matrix,
                           std::span<const float> rows, Input input, const Floats& bias = {});

// Normalizes each weight.size() values in place.
void rms_norm(Estimates& x, const Floats& weight, double epsilon);

Estimates exactly(const Floats& values);

// Allows also for one more rounding by `epsilon`. `width` only shapes the message.
void expect_near(std::string_view what, const Floats& got, const Estimates& wanted, int width,
                 double epsilon);

void expect_same_bits(std::string_view what, std::span<const float> got,
                      std::span<const float> wanted, size_t width);

// The values that no op may hide.
inline constexpr float kPoisons[] = {NAN, INFINITY, -INFINITY};

// Each of `rows` rows for which `affected` holds has a value that is not finite. The others have
// the bits of `clean`, the result without the poison, which is finite throughout.
void expect_poison_in(std::string_view what, const Floats& got, const Floats& clean, int rows,
                      const std::function<bool(int row)>& affected);

// Divides each row of both by its factor, so that expect_near's absolute slack hides nothing.
void unscale_rows(Floats& got, Estimates& wanted, const std::vector<double>& factors);

// Runs an op on `count` rows from `first`, and returns the same number of results for each.
using RowOp = std::function<Floats(int first, int count)>;

// Runs the rows one at a time, checks that groups of many sizes give the same bits with every
// thread count, and returns the results.
Floats expect_invariant(const TestDevice& device, int rows,
                        const std::function<RowOp(Backend&)>& prepare);

}  // namespace draftline::test
