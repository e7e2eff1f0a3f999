// All the kernels, for the instruction set whose primitives were defined before this point.
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/delta_net.h"
#include "cpu/kernels/logits.h"
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/rows.h"

namespace draftline::cpu {
namespace {

constexpr Kernels kTable{
    .unsigned_weights = kUnsignedWeights,
    .for_type = for_type,
    .rms_norm = rms_norm,
    .to_finite_halves = to_finite_halves,
    .attend_span = attend_span,
    .merge_spans = merge_spans,
    .finish_attention = finish_attention,
    .argmax = argmax,
    .find_at_least = find_at_least,
    .bound_scores = bound_scores,
    .weigh = weigh,
    .run_delta_head = run_delta_head,
};

}  // namespace
}  // namespace draftline::cpu
