#include "cpu/rope.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace draftline::cpu {
namespace {

template <int kStride>
void rotate_pairs(float* __restrict xs, float* __restrict ys, const float* cosines,
                  const float* sines, size_t pairs) {
  for (size_t j = 0; j < pairs; ++j) {
    const float x = xs[j * kStride];
    const float y = ys[j * kStride];
    xs[j * kStride] = x * cosines[j] - y * sines[j];
    ys[j * kStride] = x * sines[j] + y * cosines[j];
  }
}

}  // namespace

void RopeCache::select(const Rope& rope, int rows) {
  const std::span frequencies(rope.frequencies, rope.pairs);
  interleaved_ = rope.interleaved;
  if (rope.attention_factor == attention_factor_ && std::ranges::equal(frequencies, frequencies_) &&
      rows <= std::ssize(positions_)) {
    return;
  }
  const size_t capacity = std::max<size_t>(positions_.size(), round_up(rows, kMaxRows));
  table_.resize(std::max(table_.size(), 2 * capacity * rope.pairs));
  positions_.assign(capacity, -1);
  frequencies_.assign(frequencies.begin(), frequencies.end());
  attention_factor_ = rope.attention_factor;
}

void RopeCache::apply(int row, int position, float* heads, int count, int head_size) {
  const size_t pairs = frequencies_.size();
  float* cosines = table_.data() + 2 * pairs * row;
  float* sines = cosines + pairs;
  if (positions_[row] != position) {
    for (size_t j = 0; j < pairs; ++j) {
      const float angle = static_cast<float>(position) * frequencies_[j];
      cosines[j] = std::cos(angle) * attention_factor_;
      sines[j] = std::sin(angle) * attention_factor_;
    }
    positions_[row] = position;
  }
  for (float* head = heads; head < heads + count * head_size; head += head_size) {
    if (interleaved_) {
      rotate_pairs<2>(head, head + 1, cosines, sines, pairs);
    } else {
      rotate_pairs<1>(head, head + pairs, cosines, sines, pairs);
    }
  }
}

}  // namespace draftline::cpu
