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
                     const GluActivation& gating) {
  Loader& loader = block.loader;
  const int inputs = block.hidden_size();
  const auto name = [&](const char* role) { return block.name(concat(role, kind, ".weight")); };
  const auto stack = [&](const char* role, int columns, int rows) {
    return ExpertMatrix{loader.expert_matrices(name(role), columns, rows, count), rows};
  };
  Experts experts{.count = count, .width = width, .gating = gating};
  if (loader.has(name("ffn_gate_up_"))) {
    experts.gate = experts.up = stack("ffn_gate_up_", inputs, 2 * width);
    experts.up.first = width;
  } else {
    experts.gate = stack("ffn_gate_", inputs, width);
    experts.up = stack("ffn_up_", inputs, width);
  }
  experts.down = stack("ffn_down_", width, inputs);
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
  if (const std::string name = block.name("ffn_down_exps.scale"); loader.has(name)) {
    router.expert_scales = scaled(loader, loader.host_vector(name, count), config.scale);
  } else if (config.scale != 1) {
    router.expert_scales = scaled(loader, std::vector<float>(count, 1), config.scale);
  }
  if (config.hashed_ids > 0) {
    router.table =
        load_table(loader, block.name("ffn_gate_tid2eid.weight"), top_k, config.hashed_ids, count);
  } else if (config.scoring == Scoring::SqrtSoftplus) {
    router.bias = loader.vector(block.name("exp_probs_b.bias"), count);
  }

  moe.routed = load_experts(block, "exps", count, expert_width, config.gating);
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
