#include "harness.h"

namespace draftline::test {

void add_expert_cases(Cases&) {}

}  // namespace draftline::test
