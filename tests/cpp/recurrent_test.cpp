#include "harness.h"

namespace draftline::test {

void add_recurrent_cases(Cases&) {}

}  // namespace draftline::test
