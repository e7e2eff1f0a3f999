#pragma once

#include <vector>

#include "ops/backend.h"

namespace draftline::cpu {

// RoPE for the rows of a batch. A row's cosines and sines are kept until its position or the
// frequencies change, so all heads and layers share them.
class RopeCache {
 public:
  void select(const Rope& rope, int rows);

  // Rotates `count` consecutive heads in place. Different rows may run on different threads.
  void apply(int row, int position, float* heads, int count, int head_size);

 private:
  std::vector<float> frequencies_;
  float attention_factor_ = 0;
  bool interleaved_ = false;
  std::vector<int> positions_;
  std::vector<float> table_;  // [row][cosine, sine][pairs], times the attention factor
};

}  // namespace draftline::cpu
