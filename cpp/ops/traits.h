// A back end's description of itself: which ops and shapes it can run, and the memory they need.
// It needs no device, so the loader's dry run asks it before a byte is loaded, and `inspect` asks
// CUDA's on a machine without a GPU.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/tensor.h"

namespace draftline {

struct Attention;         // ops/batch.h
struct DeltaNet;          // ops/recurrent.h
struct LatentLayer;       // ops/latent.h
struct Moe;               // ops/moe.h
struct ShortConvolution;  // ops/recurrent.h

// The answer to "can you run this?".
struct Support {
  std::string refusal;         // why not, as a clause of an error message; empty if it can
  size_t workspace_bytes = 0;  // scratch memory at kMaxRows rows, which all ops share
};

// Only sizes are valid in the arguments: in a dry run every pointer inside them is null.
class BackendTraits {
 public:
  virtual ~BackendTraits() = default;

  virtual std::string_view name() const = 0;  // "cpu", "cuda"

  // What Backend::load allocates for a matrix of a supported type, padding included.
  virtual size_t weight_bytes(const Tensor& matrix) const = 0;
  // The part of that which OffloadOps::load_to_host keeps in host memory.
  virtual size_t offloaded_bytes(const Tensor& matrix) const { return weight_bytes(matrix); }
  // What Backend::activations allocates for kMaxRows rows.
  virtual size_t activation_bytes(int width) const = 0;

  // The ops that every back end has. Stacked experts are asked about through moe() alone.
  virtual Support matmul(const Tensor& matrix) const = 0;
  virtual Support attention(const Attention& shape) const = 0;
  virtual Support sampling(int vocabulary) const = 0;

  // Options of those ops and of MoeOps. A back end overrides those that it applies.
  virtual Support weight_scales() const { return lacks("per-tensor weight scales"); }
  virtual Support query_temperature() const { return lacks("attention temperature"); }
  virtual Support attention_sinks() const { return lacks("attention sinks"); }
  // ExpertMatrix::bias, Router::logit_bias and GluActivation::offset
  virtual Support expert_biases() const { return lacks("experts with biases"); }

  // The optional op groups. A back end overrides those that its Backend implements.
  virtual Support sandwich_norm(int /*hidden_size*/) const { return lacks("Gemma's norms"); }
  virtual Support per_layer_embedding(int /*size*/) const { return lacks("per-layer embeddings"); }
  virtual Support delta_net(const DeltaNet& /*net*/) const { return lacks("Gated DeltaNet"); }
  virtual Support short_convolution(const ShortConvolution& /*convolution*/) const {
    return lacks("short convolutions");
  }
  virtual Support moe(const Moe& /*moe*/, int /*hidden_size*/) const { return lacks("MoE"); }
  // `grouped_output` is the matrix for LatentOps::load_groups.
  virtual Support latent_attention(const LatentLayer& /*layer*/,
                                   const Tensor& /*grouped_output*/) const {
    return lacks("latent attention");
  }
  virtual Support hyper_connections(int /*hidden_size*/) const {
    return lacks("hyper-connections");
  }
  // DraftOps over logits of `columns` tokens. `top_k` is the k of DraftOps::top_k, or 0.
  virtual Support draft_head(int /*columns*/, int /*top_k*/) const { return lacks("draft heads"); }

 private:
  Support lacks(std::string_view what) const {
    return {"the " + std::string(name()) + " back end has no ops for " + std::string(what)};
  }
};

}  // namespace draftline
