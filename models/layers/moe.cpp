// Reads an MoE layer's router and experts, in the forms that each architecture's files use.
#include "models/layers/moe.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "model/matrix_parts.h"

namespace draftline {
namespace {

constexpr int kMaxExpertWidth = 1 << 17;
constexpr auto kInt32 = static_cast<DType>(26);  // GGUF's id; nothing computes with it

// `kind` is "exps" or "shexp". Gate and up may share a tensor, each expert's gate first.
Experts load_experts(const BlockLoader& block, const char* kind, int count, int width,
                     const GluActivation& gating, bool biased = false) {
  Loader& loader = block.loader;
  const int inputs = block.hidden_size();
  const auto stem = [&](const char* role) { return block.name(concat(role, kind)); };
  std::vector<std::string> names;
  const auto stack = [&](const char* role, int columns, int rows) {
    names.push_back(stem(role) + ".weight");
    return ExpertMatrix{loader.expert_matrices(names.back(), columns, rows, count), rows, 0,
                        biased ? loader.vector(stem(role) + ".bias", rows, count) : nullptr};
  };
  Experts experts{.count = count, .width = width, .gating = gating};
  if (loader.has(stem("ffn_gate_up_") + ".weight")) {
    experts.gate = experts.up = stack("ffn_gate_up_", inputs, 2 * width);
    experts.up.first = width;
  } else {
    experts.gate = stack("ffn_gate_", inputs, width);
    experts.up = stack("ffn_up_", inputs, width);
  }
  experts.down = stack("ffn_down_", width, inputs);
  if (count > 1) loader.place_experts(experts, names);
  return experts;
}

// The gate of the shared expert, if it has one, becomes the router's last output.
const Weight* load_router(const BlockLoader& block, int experts, bool gates_shared) {
  Loader& loader = block.loader;
  const int width = block.hidden_size();
  std::vector parts{&loader.take(block.name("ffn_gate_inp.weight"), width, experts)};
  if (gates_shared)
    parts.push_back(&loader.take(block.name("ffn_gate_inp_shexp.weight"), width, 1));
  return loader.weight(sizeof(float) * width * (experts + gates_shared), [&](Backend& backend) {
    std::vector<float> matrix;
    for (const Tensor* part : parts) {
      const std::vector<float> rows = dequantized(*part);
      matrix.insert(matrix.end(), rows.begin(), rows.end());
      loader.release(*part);
    }
    return backend.moe().load_router(matrix, width);
  });
}

const int32_t* load_table(Loader& loader, const std::string& name, int top_k, int ids,
                          int experts) {
  const Tensor& tensor = loader.find(name);
  if (tensor.type != kInt32 || tensor.shape != decltype(tensor.shape){top_k, ids, 1, 1}) {
    loader.keys().refuse(Fault::Format, "tensor ", name, " must be ", ids, " rows of ", top_k,
                         " experts, of type I32");
  }
  loader.mark_used(tensor);
  std::vector<int32_t> table(static_cast<size_t>(top_k) * ids);
  std::memcpy(table.data(), tensor.data.data(), tensor.data.size());
  if (const auto [low, high] = std::ranges::minmax(table); low < 0 || high >= experts) {
    loader.keys().refuse(Fault::Format, "tensor ", name, " names expert ", low < 0 ? low : high,
                         ", but there are ", experts);
  }
  return loader.constants(table);
}

const float* scaled(Loader& loader, std::vector<float> values, float scale) {
  for (float& value : values) value *= scale;
  return loader.constants(values);
}

// Sigmoid routing, as DeepSeek-V3 introduced it. Returns the scale of the routing weights.
float read_sigmoid_routing(const Metadata& keys, const std::string& prefix) {
  constexpr int kSigmoid = 2;  // llama.cpp's number, where 0 is the architecture's own function
  const std::string key = prefix + "expert_gating_func";
  if (const int id = keys.integer(key, 0, kAnyCount, 0); id != 0 && id != kSigmoid) {
    keys.refuse(Fault::Unsupported, key, " is ", id, "; only ", kSigmoid, " is supported");
  }
  const double scale = keys.real(prefix + "expert_weights_scale", 0, 0);
  return scale > 0 ? static_cast<float>(scale) : 1;
}

}  // namespace

bool has_moe(const BlockLoader& block) { return block.has("ffn_gate_inp.weight"); }

Moe load_moe(const BlockLoader& block, const RmsNorm& norm, const MoeConfig& config) {
  using enum MoeConfig::Shared;
  Loader& loader = block.loader;
  const Metadata& keys = block.keys();
  const std::string& prefix = block.prefix;
  const int width = block.hidden_size();
  const int count = keys.integer(prefix + "expert_count", 1, kMaxExperts);
  const int top_k =
      keys.integer(prefix + "expert_used_count", 1, std::min(count, kMaxExpertsPerToken));
  // Mixtral has only the second key.
  const std::string own_key = prefix + "expert_feed_forward_length";
  const int expert_width = keys.integer(
      keys.has(own_key) ? own_key : prefix + "feed_forward_length", 1, kMaxExpertWidth);

  Moe moe{{.norm = norm, .top_k = top_k, .scoring = config.scoring}};
  Router& router = moe.router;
  router.weight = load_router(block, count, config.shared == Gated);
  if (const std::string name = block.name("ffn_gate_inp.scale"); loader.has(name)) {
    router.norm.weight =
        scaled(loader, loader.host_vector(name, width), 1 / std::sqrt(static_cast<float>(width)));
  }
  const bool sigmoid = config.scoring == Scoring::Sigmoid;
  const float scale = sigmoid ? read_sigmoid_routing(keys, prefix) : config.scale;
  // Scaling an expert's last matrix is the same as scaling its routing weight, but for a bias.
  if (block.has("ffn_down_exps.scale") && !config.biased) {
    router.expert_scales =
        scaled(loader, loader.claim_scale(block.name("ffn_down_exps"), count), scale);
  } else if (scale != 1) {
    router.expert_scales = scaled(loader, std::vector<float>(count, 1), scale);
  }
  if (config.hashed_ids > 0) {
    router.table =
        load_table(loader, block.name("ffn_gate_tid2eid.weight"), top_k, config.hashed_ids, count);
  } else if (config.scoring != Scoring::Softmax) {
    router.bias = loader.vector(block.name("exp_probs_b.bias"), count);
  }
  if (config.biased) {
    block.require(loader.traits().expert_biases(), "MoE");
    router.logit_bias = loader.vector(block.name("ffn_gate_inp.bias"), count);
  }

  moe.routed = load_experts(block, "exps", count, expert_width, config.gating, config.biased);
  if (config.shared != None) {
    // Several shared experts are stored as one wide one.
    const int most = kMaxExpertWidth / expert_width;
    const int shared_width =
        keys.integer(prefix + "expert_shared_feed_forward_length", 1, kMaxExpertWidth,
                     expert_width * keys.integer(prefix + "expert_shared_count", 1, most, 1));
    moe.shared = load_experts(block, "shexp", 1, shared_width, config.gating);
  }
  block.require(loader.traits().moe(moe, width), "MoE");
  return moe;
}

}  // namespace draftline
