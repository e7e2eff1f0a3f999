// Sampling, log-probabilities and acceptance. ops/backend.h says what the ops compute.
#pragma once

#include "cuda/runtime/stream.h"

namespace draftline::cuda {

// sample.cu
size_t sample_workspace_bytes(int vocabulary);
void sample(Stream& stream, float* logits, int rows, int vocabulary,
            const SamplingRow* sampling_rows, int32_t* tokens, int32_t fallback);
void suppress(Stream& stream, float* logits, int rows, int vocabulary, const int32_t* tokens,
              int count);

// logprobs.cu
void logprobs(Stream& stream, const float* logits, int rows, int vocabulary,
              const SamplingRow* sampling_rows, const int32_t* tokens, Logprobs* out);

// accept.cu
void accept(Stream& stream, const ForwardBatch& batch, const int32_t* tokens,
            const int32_t* sampled, int32_t* accepted);

}  // namespace draftline::cuda
