#pragma once

#include "ops/recurrent.h"

namespace draftline::cpu {

// One value head of a Gated DeltaNet, over one slice. Heads share nothing that is written.
struct DeltaHead {
  const DeltaNet& net;
  const RecurrentLayout& recurrent_layout;
  const SequenceSlice& slice;
  int head;
  const float* projected;  // [batch's rows][net.projected_width()]
  float* out;              // [batch's rows][net.value_width()]
  float* scratch;          // room for one matrix
};

}  // namespace draftline::cpu
