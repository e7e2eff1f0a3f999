#pragma once

#include "ops/backend.h"

namespace draftline {

class ExpertOps {
 public:
  virtual ~ExpertOps() = default;
};

}  // namespace draftline
