// The host side of each kernel. ops/backend.h says what the ops compute.
#pragma once

#include <initializer_list>

#include "cuda/common/layout.h"
#include "cuda/runtime/stream.h"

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
                    const Linear& up, const Gating& gating, Activations& out);
void multiply_logits(Stream& stream, const Activations& in, int rows, const Weight& head,
                     float scale, float softcap, float* logits);

// rows.cu
void normalize(Stream& stream, const float* x, const int32_t* select, int rows, const Norm& norm,
               Activations& out);
void add_and_normalize(Stream& stream, const Partials& partials, bool accumulate, float* x,
                       const Norm& norm, Activations& out);
void add_normalize_and_tap(Stream& stream, const Partials& partials, float* x, const Norm& norm,
                           Activations& out, const Tap& copy);
void add_sandwiched(Stream& stream, const Partials& partials, const Sandwich& sandwich, float* x,
                    const Norm& norm, Activations& out);
void gate_layer_input(Stream& stream, const Partials& gates, float scale, const LayerInput& input,
                      Activations& out);
void suppress(Stream& stream, float* logits, int rows, int vocabulary, const int32_t* tokens,
              int count);
void read_clock(Stream& stream, int64_t* nanoseconds);
void tap(Stream& stream, const float* x, int rows, int width, float scale, Activations& out,
         int column);

// attention.cu
void rotate_and_store(Stream& stream, const Partials& qkv, const QkvProjection& projection,
                      const Attention& attention, const Step& step, Queries q);
void attend(Stream& stream, Queries q, const Attention& attention, float scale, const Step& step,
            Activations& out);

// sampling.cu
void sample(Stream& stream, float* logits, int rows, int vocabulary, const Draw* draws,
            int32_t* tokens);
void score(Stream& stream, const float* logits, int rows, int vocabulary, const Draw* draws,
           const int32_t* tokens, Scores* out);
void accept(Stream& stream, const Step& step, const int32_t* tokens, const int32_t* drawn,
            int32_t* accepted);

}  // namespace draftline::cuda
