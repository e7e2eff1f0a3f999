// The router: which rows go to which experts, worked out on the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/runtime/stream.h"
#include "ops/moe.h"

namespace draftline::cuda {

// A token-expert assignment: a row, and a slot among its top-k. The shared expert has slot top_k.
struct Assignment {
  uint32_t code;

  DRAFTLINE_SHARED static Assignment of(int row, int slot) {
    return {static_cast<uint32_t>(slot * kMaxLongRows + row)};
  }
  DRAFTLINE_SHARED int row() const { return static_cast<int>(code % kMaxLongRows); }
  DRAFTLINE_SHARED int slot() const { return static_cast<int>(code / kMaxLongRows); }
};

// With at most this many assignments, and no more than there are experts, they are kept in one
// list. A warp can then find any expert's rows with a single load.
inline constexpr int kMaxListed = 128;

struct alignas(4) ListedAssignment {
  uint16_t expert;
  uint16_t code;
};

struct Routes {
  uint32_t* counts;          // [kMaxExperts]: each expert's assignments
  float* weights;            // [top_k + 1][rows]: the routing weights
  uint16_t* assignments;     // [expert][rows * top_k]: their codes, in no particular order
  ListedAssignment* listed;  // [rows][top_k]. If set, it stands in for `assignments`.
  int rows;
  int top_k;

  DRAFTLINE_SHARED uint16_t* assigned_to(int expert) const {
    return assignments + static_cast<size_t>(expert) * rows * top_k;
  }
  DRAFTLINE_SHARED float* weight(Assignment assignment) const {
    return &weights[assignment.slot() * rows + assignment.row()];
  }
};

std::unique_ptr<Weight> load_router(Stream& stream, std::span<const float> matrix, int inputs);

size_t routing_bytes(const Moe& moe, int hidden_size, int rows);
// `workspace` is routing_bytes() of device memory, aligned to 16 bytes.
Routes route(Stream& stream, const Moe& moe, const MoeInput& in, std::byte* workspace);

}  // namespace draftline::cuda
