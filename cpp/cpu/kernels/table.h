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
    .paired_columns = kPairedColumns,
    .for_type = for_type,
    .rms_norm = rms_norm,
    .to_fp16 = to_fp16,
    .hadamard = hadamard,
    .to_q8 = to_q8,
    .attend_span = attend_span,
    .merge_spans = merge_spans,
    .finish_attention = finish_attention,
    .below_infinity = below_infinity,
    .argmax = argmax,
    .find_at_least = find_at_least,
    .bound_scores = bound_scores,
    .softmax_weights = softmax_weights,
    .run_delta_head = run_delta_head,
};

}  // namespace
}  // namespace draftline::cpu
