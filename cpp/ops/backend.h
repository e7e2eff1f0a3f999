// The op interface. Models are written against it once; the CPU runs the calls, and CUDA captures
// them into graphs. This file has the ops of a dense Llama, which every back end implements. The
// other ops come in optional groups, each with a header of its own.
//
// Every op is batch-invariant: the bits of an output row depend on that row's inputs and on the
// weights, never on the number of rows or threads, or on the row's place in the batch.
//
// No op hides a NaN or an infinity. One in a row's input makes that row's output non-finite, and
// reaches other rows only through the caches of its own sequence, at later positions. Nor does an
// op saturate: matmul inputs keep fp32's range, and an RMSNorm whose squares overflow gives NaN.
//
// Raw pointers are to device memory, and float matrices are dense and row-major.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/error.h"
#include "core/tensor.h"
#include "ops/batch.h"
#include "ops/device.h"
#include "ops/gating.h"
#include "ops/sampling.h"

namespace draftline {

inline constexpr int kMaxHeadSize = 512;

// A matrix, repacked for a back end's matmul kernels. `inputs` is a multiple of 32.
struct Weight {
  Weight(int out, int in) : outputs(out), inputs(in) {}
  virtual ~Weight() = default;
  const int outputs;
  const int inputs;
  mutable bool reread = false;  // a caching hint: one forward pass reads the matrix many times
};

// [max_rows][width] inputs to a matmul, in whatever format the back end's kernels want.
struct Activations {
  Activations(int columns, int rows) : width(columns), max_rows(rows) {}
  virtual ~Activations() = default;
  const int width;
  const int max_rows;  // kMaxRows or kMaxLongRows
};

struct Linear {
  const Weight* weight = nullptr;
  const float* bias = nullptr;
};

// RMSNorm: x / sqrt(mean(x^2) + epsilon) * weight
struct RmsNorm {
  const float* weight = nullptr;
  float epsilon = 0;
};

// Where one auxiliary hidden state goes: the arguments of Backend::store_activations.
struct AuxHiddenSlot {
  Activations* out = nullptr;
  int column = 0;
  float scale = 1;
};

// RoPE. Pair j < pairs is rotated by the float product position * frequencies[j].
struct Rope {
  const float* frequencies = nullptr;
  int pairs = 0;
  bool interleaved = false;    // a pair is (2j, 2j + 1) as in GPT-J, not (j, j + pairs) as in NeoX
  float attention_factor = 1;  // YaRN's multiplier of the cosine and the sine
};

// Attention temperature, as in Llama 4 and Mistral 3: queries grow with their position, in steps.
struct QueryTemperature {
  float beta = 0;
  int period = 1;

  DRAFTLINE_SHARED float factor(int position) const {
    const int steps = position / period;
    return 1 + beta * logf(static_cast<float>(steps + 1));
  }
};

struct QkvProjection {
  // Without q.weight no queries are made, and without k.weight no keys or values. With k.weight
  // but no v.weight, the values start as the output of the key projection.
  Linear q, k, v;
  RmsNorm q_norm, k_norm;  // QK-norm: per head, before RoPE; skipped without a weight
  Rope rope;
  RmsNorm v_norm;
  QueryTemperature temperature;  // multiplies the queries, after RoPE
};

// Values and gates are [rows][heads * head_size]. With gates, each head of the query projection is
// twice as long: the query, then its gate.
struct Queries {
  float* values = nullptr;
  float* gates = nullptr;
  // [heads], attention sinks: the score, as it enters the softmax, of a key whose value is zero
  const float* sinks = nullptr;
};

class DraftOps;      // ops/drafting.h
class GemmaOps;      // ops/gemma.h
class HyperOps;      // ops/hyper.h
class LatentOps;     // ops/latent.h
class MoeOps;        // ops/moe.h
class OffloadOps;    // ops/offload.h
class RecurrentOps;  // ops/recurrent.h

class Backend : public Device {
 public:
  // Every op that reads the weight applies Tensor::scales to it, before any bias.
  virtual std::unique_ptr<Weight> load(const Tensor& matrix) = 0;
  virtual std::unique_ptr<Activations> activations(int width, int max_rows) = 0;

  // Copies one position of a KV cache page to the host, for audits: [2][kv_heads][head_bytes],
  // keys first. A head is its fp16 values, or for KvType::Q8 its codes and then their scale.
  virtual void read_cache(const Attention& attention, const std::byte* page, int slot,
                          uint16_t* host) = 0;

  // x[r] = scale * table[tokens[r]]
  virtual void embed(const Weight& table, const int32_t* tokens, int rows, float scale,
                     float* x) = 0;

  // out[r] = norm(x[select[r]]), or norm(x[r]) if `select` is null. A norm without a weight only
  // copies.
  virtual void rms_norm(const float* x, const int32_t* select, int rows, const RmsNorm& norm,
                        Activations& out) = 0;

  // The same, for `width` floats that another norm is to read.
  virtual void rms_norm_floats(const float* x, const int32_t* select, int rows, int width,
                               const RmsNorm& norm, float* out) = 0;

  // out[r][column ...] = scale * x[r]. `width` and `column` are multiples of 32.
  virtual void store_activations(const float* x, int rows, int width, float scale, Activations& out,
                                 int column) = 0;

  // The QKV projection, QK-norm and RoPE. Keys and values go to the KV cache, except where
  // the row's page is null. Values and gates are not rotated, and gates are not normalized.
  // Nothing is clamped: a key or value beyond fp16's range makes attend()'s output non-finite
  // for the rows that see its position, and for no others.
  virtual void project_qkv(const Activations& in, const QkvProjection& projection,
                           const Attention& attention, const ForwardBatch& batch, Queries q) = 0;

  // Paged attention with GQA: out[r] = softmax(scale * q[r] . keys) . values, over the positions
  // from first_key to last_key and the sink, and times sigmoid(gate) if there are gates
  virtual void attend(Queries q, const Attention& attention, float scale, const ForwardBatch& batch,
                      Activations& out) = 0;

  // x = (accumulate ? x : 0) + linear(in), then out = norm(x)
  virtual void project_residual(const Activations& in, const Linear& linear, int rows,
                                bool accumulate, float* x, const RmsNorm& norm,
                                Activations& out) = 0;

  // x += linear(in), out = norm(x), and x is stored as an auxiliary hidden state. A back end may
  // fuse the two ops to save a kernel launch.
  virtual void project_residual_aux(const Activations& in, const Linear& linear, int rows, float* x,
                                    const RmsNorm& norm, Activations& out,
                                    const AuxHiddenSlot& copy) {
    project_residual(in, linear, rows, true, x, norm, out);
    store_activations(x, rows, out.width, copy.scale, *copy.out, copy.column);
  }

  // SwiGLU or GeGLU: out = gating(gate(in), up(in))
  virtual void project_gated(const Activations& in, const Linear& gate, const Linear& up,
                             const GluActivation& gating, int rows, Activations& out) = 0;

  // A plain matmul to floats, as the LM head needs: logits = cap(scale * head(in)), where
  // cap(y) = softcap * tanh(y / softcap) if softcap > 0
  virtual void project_logits(const Activations& in, const Weight& head, int rows, float scale,
                              float softcap, float* logits) = 0;

  // logits[r][tokens[i]] = -infinity, for i < count
  virtual void suppress(float* logits, int rows, int vocabulary, const int32_t* tokens,
                        int count) = 0;

  // tokens[sampling_rows[r].slot] = the token sampled from logits[r]. Biases, penalties and masks
  // are applied in place. The token is `fallback` if the row held a NaN or +infinity before that,
  // or if no allowed token had a finite logit. A drafter passes a real token, so that it can be
  // verified.
  virtual void sample(float* logits, int rows, int vocabulary, const SamplingRow* sampling_rows,
                      int32_t* tokens, int32_t fallback) = 0;
  void sample(float* logits, int rows, int vocabulary, const SamplingRow* sampling_rows,
              int32_t* tokens) {
    sample(logits, rows, vocabulary, sampling_rows, tokens, kNoToken);
  }

  // out[r] = the first sampling_rows[r].logprob_count entries, from the log-softmax of logits[r]
  // as sample() left them. The sampled token is tokens[sampling_rows[r].slot]; if that is
  // kNoToken, so is every entry's.
  virtual void logprobs(const float* logits, int rows, int vocabulary,
                        const SamplingRow* sampling_rows, const int32_t* tokens, Logprobs* out) = 0;

  // accepted[s] = how many of slice s's leading drafts equal the token sampled from the row before
  // them. kNoToken equals nothing.
  virtual void accept(const ForwardBatch& batch, const int32_t* tokens, const int32_t* sampled,
                      int32_t* accepted) = 0;

  // The optional op groups. The dry run refuses a model that needs one which traits() disclaims.
  virtual DraftOps& drafting() { missing("draft heads"); }
  virtual GemmaOps& gemma() { missing("Gemma's layers"); }
  virtual HyperOps& hyper() { missing("hyper-connections"); }
  virtual LatentOps& latent() { missing("latent attention"); }
  virtual MoeOps& moe() { missing("MoE"); }
  virtual RecurrentOps& recurrent() { missing("recurrent layers"); }
  // Null unless the device has memory of its own, apart from the host's.
  virtual OffloadOps* offloading() { return nullptr; }

 private:
  [[noreturn]] void missing(const char* group) const {
    fail(Fault::Unsupported, description(), " has no ops for ", group);
  }
};

}  // namespace draftline
