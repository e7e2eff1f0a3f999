#pragma once

#include <cstddef>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace draftline::cpu {

// Rows of floats, with a quantized copy for each format that has been asked for since they changed.
class HostActivations final : public Activations {
 public:
  HostActivations(int columns, int rows);

  // [max_rows][width]
  float* overwrite();

  // The first `rows` rows, format.row_bytes(width) apart.
  const std::byte* read(const InputFormat& format, int rows, ThreadPool& pool) const;

 private:
  struct Copy {
    decltype(InputFormat::quantize) quantize;
    Memory memory;
    int rows = 0;  // that are up to date
  };

  Memory values_;
  mutable std::vector<Copy> copies_;
};

}  // namespace draftline::cpu
