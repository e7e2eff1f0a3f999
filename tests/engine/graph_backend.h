// The CPU back end posing as one that captures CUDA graphs. A GPU replays a graph's recorded
// arguments whatever the host passes later; this one throws if they differ.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <type_traits>

#include "ops/drafting.h"
#include "ops/gemma.h"
#include "ops/recurrent.h"
#include "smoke.h"

namespace draftline::smoke {

class GraphBackend : public Backend, GemmaOps, DraftOps, RecurrentOps {
 public:
  int replays = 0;
  std::optional<size_t> memory_left;  // stands in for free_memory()
  size_t graphs() const { return graphs_.size(); }

  void run(const GraphKey& key, const std::function<void()>& ops) override {
    calls_.clear();
    ops();
    const auto [graph, captured] = graphs_.emplace(key, calls_);
    replays += captured ? 0 : 1;
    const auto [now, before] = std::ranges::mismatch(calls_, graph->second);
    expect(now == calls_.end() && before == graph->second.end(), "a graph key does not cover ",
           now == calls_.end() ? "the number of ops" : now->first);
  }
  bool captures_graphs() const override { return true; }
  size_t free_memory() const override { return memory_left.value_or(cpu_->free_memory()); }

  const BackendTraits& traits() const override { return cpu_->traits(); }
  std::string description() const override { return "graph checker"; }
  Memory allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  void upload(void* to, const void* from, size_t bytes) override { cpu_->upload(to, from, bytes); }
  void copy(void* to, const void* from, size_t bytes) override {
    note("copy", to, from, bytes);
    cpu_->copy(to, from, bytes);
  }
  const void* fetch(const void* from, size_t bytes,
                    const std::function<void()>& meanwhile) override {
    return cpu_->fetch(from, bytes, meanwhile);
  }
  std::unique_ptr<Weight> load(const Tensor& matrix) override { return cpu_->load(matrix); }
  std::unique_ptr<Activations> activations(int width, int max_rows) override {
    return cpu_->activations(width, max_rows);
  }
  void read_cache(const Attention& a, const std::byte* page, int slot, uint16_t* host) override {
    cpu_->read_cache(a, page, slot, host);
  }
  GemmaOps& gemma() override { return *this; }
  DraftOps& drafting() override { return *this; }
  RecurrentOps& recurrent() override { return *this; }

  // OP(group, name, n) overrides an op of n arguments, whose types it takes from the interface.
  // clang-format off
#define ARG(Group, name, i) decltype(parameter<i>(&Group::name)) a##i
#define PARAMS_1(G, f) ARG(G, f, 0)
#define PARAMS_3(G, f) PARAMS_1(G, f), ARG(G, f, 1), ARG(G, f, 2)
#define PARAMS_4(G, f) PARAMS_3(G, f), ARG(G, f, 3)
#define PARAMS_5(G, f) PARAMS_4(G, f), ARG(G, f, 4)
#define PARAMS_6(G, f) PARAMS_5(G, f), ARG(G, f, 5)
#define PARAMS_7(G, f) PARAMS_6(G, f), ARG(G, f, 6)
#define ARGS_1 a0
#define ARGS_3 a0, a1, a2
#define ARGS_4 ARGS_3, a3
#define ARGS_5 ARGS_4, a4
#define ARGS_6 ARGS_5, a5
#define ARGS_7 ARGS_6, a6
#define OP(Group, name, n) \
  void name(PARAMS_##n(Group, name)) override { note(#name, ARGS_##n); group<Group>().name(ARGS_##n); }

 protected:
  template <size_t I, typename Group, typename... Parameters>
  static std::tuple_element_t<I, std::tuple<Parameters...>> parameter(void (Group::*)(Parameters...));

  OP(Device, read_clock, 1)
  OP(Backend, embed, 5) OP(Backend, rms_norm, 5) OP(Backend, store_activations, 6)
  OP(Backend, project_qkv, 5) OP(Backend, attend, 5) OP(Backend, project_residual, 7)
  OP(Backend, project_gated, 6) OP(Backend, project_logits, 6) OP(Backend, suppress, 5)
  OP(Backend, logprobs, 6) OP(Backend, accept, 4) OP(Backend, rms_norm_floats, 6)
  OP(GemmaOps, project_sandwich, 7) OP(GemmaOps, gate_per_layer_embedding, 6)
  OP(DraftOps, project_cell, 5) OP(DraftOps, sample_draft_step, 4) OP(DraftOps, sample_from_pool, 7)
  OP(DraftOps, max_from_step, 4) OP(DraftOps, top_k, 6) OP(DraftOps, score_edges, 3)
  OP(DraftOps, walk, 5) OP(DraftOps, convolve_input, 5) OP(DraftOps, convolve_output, 6)
  OP(RecurrentOps, delta_net, 5) OP(RecurrentOps, replay_log, 3) OP(RecurrentOps, short_convolution, 5)
      // clang-format on

      void sample(float* logits, int rows, int vocabulary, const SamplingRow* sampling_rows,
                  int32_t* tokens, int32_t fallback) override {
    note("sample", logits, rows, vocabulary, sampling_rows, tokens, fallback);
    cpu_->sample(logits, rows, vocabulary, sampling_rows, tokens, fallback);
  }

  std::unique_ptr<Backend> cpu_ = open_backend({"cpu", 1});

 private:
  template <typename Group>
  Group& group() {
    if constexpr (std::is_same_v<Group, GemmaOps>) {
      return cpu_->gemma();
    } else if constexpr (std::is_same_v<Group, DraftOps>) {
      return cpu_->drafting();
    } else if constexpr (std::is_same_v<Group, RecurrentOps>) {
      return cpu_->recurrent();
    } else {
      return *cpu_;
    }
  }

  void note(std::string_view op, const auto&... arguments) {
    calls_.emplace_back(op, 0);
    mix_all(arguments...);
  }
  void mix_all(const auto&... values) { (mix(values), ...); }

  // These carry a pass's own values. A new field stops the build here until it is hashed too.
  void mix(const ForwardBatch& batch) {
    const auto& [row_count, slice_count, longest, rows, slices] = batch;
    mix_all(row_count, slice_count, longest, rows, slices);
  }
  void mix(const DraftSequences& sequences) {
    const auto& [count, longest, spans, anchors] = sequences;
    mix_all(count, longest, spans, anchors);
  }
  void mix(const DraftStep& step) {
    const auto& [sequences, index] = step;
    mix_all(sequences, index);
  }
  void mix(const DraftStepLogits& step) {
    const auto& [logits, columns, ids, addition] = step;
    mix_all(logits, columns, ids, addition);
  }

  // Other structs with floats or padding describe layers, and are fixed when a model is loaded.
  template <typename T>
  void mix(const T& value) {
    if constexpr (std::is_polymorphic_v<T>) {
      mix(&value);
    } else if constexpr (std::is_scalar_v<T> || std::has_unique_object_representations_v<T>) {
      uint64_t& hash = calls_.back().second;
      for (const std::byte byte : std::as_bytes(std::span(&value, 1))) {
        hash = mix_counter(hash, static_cast<uint64_t>(byte));
      }
    }
  }

  // Each op, and the hash of its arguments.
  using Calls = std::vector<std::pair<std::string_view, uint64_t>>;
  Calls calls_;
  std::map<GraphKey, Calls> graphs_;
};

}  // namespace draftline::smoke
