// The op interface. Models are written against it once; the CPU runs the calls and CUDA captures
// them into graphs.
//
// Every op is invariant: the bits of an output row depend on that row's inputs and on the weights,
// never on how many rows or threads there are, or on where the row stands among them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "ops/gating.h"
#include "ops/sampling.h"
#include "ops/step.h"

namespace draftline {

inline constexpr int kLargestHead = 512;  // of attention, in values

// Zero-filled device memory, aligned to at least 64 bytes. It must not outlive its back end.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A matrix, repacked for a back end's kernels. `inputs` is a multiple of 32.
struct Weight {
  Weight(int out, int in) : outputs(out), inputs(in) {}
  virtual ~Weight() = default;
  const int outputs;
  const int inputs;
  mutable bool reread = false;  // a hint that one pass reads it many times
};

// Up to kMaxRows rows of input to a matrix product, in whatever form the kernels want.
struct Activations {
  explicit Activations(int columns) : width(columns) {}
  virtual ~Activations() = default;
  const int width;
};

// Raw pointers below are to device memory, and float matrices are dense and row-major.

struct Linear {
  const Weight* weight = nullptr;
  const float* bias = nullptr;
};

// x / sqrt(mean(x^2) + epsilon) * weight
struct Norm {
  const float* weight = nullptr;
  float epsilon = 0;
};

// Where a copy of the residual stream goes; see Backend::tap.
struct Tap {
  Activations* out = nullptr;
  int column = 0;
  float scale = 1;
};

// Pair j < pairs turns by the float product position * frequencies[j] and is multiplied by `gain`.
struct Rope {
  const float* frequencies = nullptr;
  int pairs = 0;
  bool adjacent = false;  // elements (2j, 2j + 1) rather than (j, j + pairs)
  float gain = 1;
};

struct QkvProjection {
  // Without q.weight no queries are made, and without k.weight no keys or values. With k.weight
  // but no v.weight, the values start from the keys' product.
  Linear q, k, v;
  Norm q_norm, k_norm;  // per head, before RoPE; skipped without a weight
  Rope rope;
  Norm v_norm;
};

// Both are [rows][heads * head_size]. With gates, each head of the query product is twice as long:
// the query, then its gate.
struct Queries {
  float* values = nullptr;
  float* gates = nullptr;
};

// What stands between a sublayer's result y and the residual stream x in a model that normalizes on
// both sides of its sublayers:  x = scale * (x + norm(y))
struct Sandwich {
  Norm norm;
  float scale = 1;
  // If another sublayer ran beside this one, y is first own_norm(y) + parallel_norm(parallel).
  const float* parallel = nullptr;
  Norm own_norm, parallel_norm;
};

// What a token brings to one layer besides the residual stream: norm(projected) + embedded. Both
// point at the layer's first column, in matrices whose rows are `stride` long.
struct LayerInput {
  const float* projected;
  Norm norm;
  const float* embedded;
  int stride;
};

// Names a fixed series of op calls: equal keys promise equal arguments.
using PassKey = std::vector<int>;

class DraftOps;      // ops/drafting.h
class ExpertOps;     // ops/experts.h
class HyperOps;      // ops/hyper.h
class LatentOps;     // ops/latent.h
class RecurrentOps;  // ops/recurrent.h

class Backend {
 public:
  virtual ~Backend() = default;

  // "cpu (avx2, 2 threads)", "cuda (NVIDIA H100)"
  virtual std::string description() const = 0;
  virtual bool is_gpu() const { return false; }

  // How many more bytes could be allocated now.
  virtual size_t free_memory() const = 0;
  virtual Memory allocate(size_t bytes) = 0;
  virtual std::unique_ptr<Weight> load(const Tensor& matrix) = 0;
  virtual std::unique_ptr<Activations> activations(int width) = 0;

  // Copies after the ops called so far. The host bytes may be reused on return.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  // The same from device memory.
  virtual void copy(void* device, const void* from, size_t bytes) = 0;
  // Waits for the ops called so far. The host view lasts until the next call on this back end.
  // It does not wait for the ops that `meanwhile` calls, which must leave those bytes alone.
  virtual const void* fetch(const void* device, size_t bytes,
                            const std::function<void()>& meanwhile) = 0;
  const void* fetch(const void* device, size_t bytes) { return fetch(device, bytes, {}); }
  // A position's keys then values, [2][kv_heads][head_size] halves, for audits.
  virtual void read_cache(const Attention& attention, const std::byte* page, int slot,
                          uint16_t* host) = 0;

  // Calls `ops`, or replays a recording of an earlier call under the same key.
  virtual void run(const PassKey& key, const std::function<void()>& ops) = 0;
  // Whether it does record, so that a few spare rows cost less than a key that is new.
  virtual bool records_passes() const { return false; }
  // Writes the device's clock once the ops called so far are done. This times part of a recorded
  // pass without waiting for it.
  virtual void read_clock(int64_t* nanoseconds) = 0;

  // x[r] = scale * table[tokens[r]]
  virtual void embed(const Weight& table, const int32_t* tokens, int rows, float scale,
                     float* x) = 0;

  // out[r] = norm(x[select[r]]), or norm(x[r]) if `select` is null. A norm without a weight only
  // copies.
  virtual void normalize(const float* x, const int32_t* select, int rows, const Norm& norm,
                         Activations& out) = 0;

  // out[r][column ...] = scale * x[r]. `width` and `column` are multiples of 32.
  virtual void tap(const float* x, int rows, int width, float scale, Activations& out,
                   int column) = 0;

  // Projects, normalizes and rotates. Keys and values, clamped to finite halves, go to the cache,
  // except where the row's page is null. Values and gates are not rotated, nor gates normalized.
  virtual void project_qkv(const Activations& in, const QkvProjection& projection,
                           const Attention& attention, const Step& step, Queries q) = 0;

  // out[r] = softmax(scale * q[r] . keys) . values, over first_key to last_key, and times
  // logistic(gate) if there are gates
  virtual void attend(Queries q, const Attention& attention, float scale, const Step& step,
                      Activations& out) = 0;

  // x = (accumulate ? x : 0) + linear(in), then out = norm(x)
  virtual void project_residual(const Activations& in, const Linear& linear, int rows,
                                bool accumulate, float* x, const Norm& norm, Activations& out) = 0;

  // The same, accumulating, and then a tap of x. A back end may save a launch by doing both at
  // once.
  virtual void project_and_tap(const Activations& in, const Linear& linear, int rows, float* x,
                               const Norm& norm, Activations& out, const Tap& copy) {
    project_residual(in, linear, rows, true, x, norm, out);
    tap(x, rows, out.width, copy.scale, *copy.out, copy.column);
  }

  // linear(in) joins x through the sandwich, then out = norm(x)
  virtual void project_sandwich(const Activations& in, const Linear& linear, int rows,
                                const Sandwich& sandwich, float* x, const Norm& norm,
                                Activations& out) = 0;

  // out = gating(gate(in), up(in))
  virtual void project_gated(const Activations& in, const Linear& gate, const Linear& up,
                             const Gating& gating, int rows, Activations& out) = 0;

  // out = gelu(scale * gate(in)) * input
  virtual void gate_layer_input(const Activations& in, const Weight& gate, float scale,
                                const LayerInput& input, int rows, Activations& out) = 0;

  // logits = cap(scale * head(in)), where cap(y) = softcap * tanh(y / softcap) if softcap > 0
  virtual void project_logits(const Activations& in, const Weight& head, int rows, float scale,
                              float softcap, float* logits) = 0;

  // logits[r][tokens[i]] = -infinity, for i < count
  virtual void suppress(float* logits, int rows, int vocabulary, const int32_t* tokens,
                        int count) = 0;

  // tokens[draws[r].slot] = the draw from logits[r]. Masks and penalties are applied in place.
  virtual void sample(float* logits, int rows, int vocabulary, const Draw* draws,
                      int32_t* tokens) = 0;

  // out[r] = the first draws[r].scores entries, from the log-softmax of logits[r] as `sample` left
  // them. The drawn token is tokens[draws[r].slot].
  virtual void score(const float* logits, int rows, int vocabulary, const Draw* draws,
                     const int32_t* tokens, Scores* out) = 0;

  // accepted[s] = how many of segment s's leading drafts equal the draw from the row before
  virtual void accept(const Step& step, const int32_t* tokens, const int32_t* drawn,
                      int32_t* accepted) = 0;

  virtual DraftOps& drafting() = 0;
  virtual ExpertOps& experts() = 0;
  virtual HyperOps& hyper() = 0;
  virtual LatentOps& latent() = 0;
  virtual RecurrentOps& recurrent() = 0;
};

// A typed array in device memory.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(Backend& backend, size_t count) : memory_(backend.allocate(count * sizeof(T))) {}
  Buffer(Backend& backend, std::span<const T> values) : Buffer(backend, values.size()) {
    backend.upload(data(), values.data(), values.size_bytes());
  }

  T* data() const { return reinterpret_cast<T*>(memory_.get()); }

 private:
  Memory memory_;
};

}  // namespace draftline
