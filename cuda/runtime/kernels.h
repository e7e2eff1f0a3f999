// The host side of each kernel. ops/backend.h says what the ops compute.
#pragma once

#include <initializer_list>

#include "cuda/common/layout.h"
#include "cuda/runtime/stream.h"
#include "ops/gemma.h"

namespace draftline::cuda {

// weights.cu
std::unique_ptr<Weight> repack(Stream& stream, const Tensor& matrix);
void embed(Stream& stream, const Weight& table, const int32_t* tokens, int rows, float scale,
           float* x);

// matmul.cu. The partials are in the stream's scratch, with the linears' outputs side by side.
Partials multiply_split(Stream& stream, const Activations& in, int rows,
                        std::initializer_list<Linear> linears);
// The same with splits of a given length, of which there may be any number.
Partials multiply_split(Stream& stream, const Activations& in, int rows,
                        std::initializer_list<Linear> linears, int slices_per_split);
void multiply_gated(Stream& stream, const Activations& in, int rows, const Linear& gate,
                    const Linear& up, const GluActivation& gating, Activations& out);
void multiply_logits(Stream& stream, const Activations& in, int rows, const Weight& head,
                     float scale, float softcap, float* logits);

// rows.cu
void rms_norm(Stream& stream, const float* x, const int32_t* select, int rows, const RmsNorm& norm,
              Activations& out);
void add_rms_norm(Stream& stream, const Partials& partials, bool accumulate, float* x,
                  const RmsNorm& norm, Activations& out);
void add_rms_norm_aux(Stream& stream, const Partials& partials, float* x, const RmsNorm& norm,
                      Activations& out, const AuxHiddenSlot& copy);
void add_sandwiched(Stream& stream, const Partials& partials, const SandwichNorm& sandwich,
                    float* x, const RmsNorm& norm, Activations& out);
void gate_per_layer_embedding(Stream& stream, const Partials& gates, float scale,
                              const PerLayerEmbedding& input, Activations& out);
void suppress(Stream& stream, float* logits, int rows, int vocabulary, const int32_t* tokens,
              int count);
void read_clock(Stream& stream, int64_t* nanoseconds);
void store_activations(Stream& stream, const float* x, int rows, int width, float scale,
                       Activations& out, int column);

// attention.cu
void rotate_and_store(Stream& stream, const Partials& qkv, const QkvProjection& projection,
                      const Attention& attention, const ForwardBatch& batch, Queries q);
void attend(Stream& stream, Queries q, const Attention& attention, float scale,
            const ForwardBatch& batch, Activations& out);

// sampling.cu
void sample(Stream& stream, float* logits, int rows, int vocabulary,
            const SamplingRow* sampling_rows, int32_t* tokens);
void logprobs(Stream& stream, const float* logits, int rows, int vocabulary,
              const SamplingRow* sampling_rows, const int32_t* tokens, Logprobs* out);
void accept(Stream& stream, const ForwardBatch& batch, const int32_t* tokens,
            const int32_t* sampled, int32_t* accepted);

}  // namespace draftline::cuda
