#pragma once

#include "ops/backend.h"

namespace draftline {

class RecurrentOps {
 public:
  virtual ~RecurrentOps() = default;
};

}  // namespace draftline
