// Which rows go to which experts, worked out on the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/runtime/stream.h"
#include "ops/moe.h"

namespace draftline::cuda {

// One of a row's choices. The shared expert comes after those that the router made.
struct Visit {
  uint32_t code;

  DRAFTLINE_SHARED static Visit of(int row, int choice) {
    return {static_cast<uint32_t>(choice * kMaxRows + row)};
  }
  DRAFTLINE_SHARED int row() const { return static_cast<int>(code % kMaxRows); }
  DRAFTLINE_SHARED int choice() const { return static_cast<int>(code / kMaxRows); }
};

struct Routes {
  uint32_t* counts;  // [kMaxExperts]: of visits
  float* weights;    // [choices + 1][rows]
  uint16_t* visits;  // [expert][rows * choices]: their codes, in no particular order
  int rows;
  int top_k;

  DRAFTLINE_SHARED uint16_t* visits_to(int expert) const {
    return visits + static_cast<size_t>(expert) * rows * top_k;
  }
  DRAFTLINE_SHARED float* weight(Visit visit) const {
    return &weights[visit.choice() * rows + visit.row()];
  }
};

std::unique_ptr<Weight> load_router(Stream& stream, std::span<const float> matrix, int inputs);

// `space` is routing_bytes() of device memory, aligned to 16 bytes.
size_t routing_bytes(const Moe& moe, int rows);
Routes route(Stream& stream, const Moe& moe, const MoeInput& in, std::byte* space);

}  // namespace draftline::cuda
