#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace draftline {

// A sequence's tokens as penalties need them, in device memory. Repeats are merged now and then, so
// its size follows the number of distinct tokens and not the length.
class History {
 public:
  explicit History(Backend& backend) : backend_(backend) {}

  // `tokens` must go on from those of the last call, as far as rewind() kept them. The result lasts
  // until a call with other arguments.
  std::span<const TokenCount> of(std::span<const int32_t> tokens, int prompt_length);
  void rewind(int length);

 private:
  void merge(int count);

  Backend& backend_;
  int prompt_length_ = 0;
  int length_ = 0;
  int unmerged_ = 0;  // the latest tokens, which have an entry each and so can be taken back
  std::vector<TokenCount> entries_;
  Buffer<TokenCount> device_;
  size_t capacity_ = 0;
  size_t uploaded_ = 0;
};

}  // namespace draftline
