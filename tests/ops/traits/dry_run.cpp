// The loader's dry run asks a back end's traits about everything that a model will run.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>
#include <map>
#include <sstream>

#include "gguf_writer.h"
#include "models/registry.h"

namespace draftline {
namespace {

constexpr uint32_t kSize = 32;  // of every dimension

// Refuses one question, and otherwise answers with sizes that are easy to recognize.
class FakeTraits final : public BackendTraits {
 public:
  explicit FakeTraits(std::string refused = "") : refused_(std::move(refused)) {}

  std::string_view name() const override { return "fake"; }
  size_t weight_bytes(const Tensor&) const override { return 1000; }
  size_t activation_bytes(int) const override { return size_t{1} << 40; }
  Support matmul(const Tensor&) const override { return answer("matmul"); }
  Support attention(const Attention&) const override { return answer("attention", 777); }
  Support sampling(int) const override { return answer("sampling"); }
  Support weight_scales() const override { return answer("scales"); }
  Support query_temperature() const override { return answer("temperature"); }
  Support attention_sinks() const override { return answer("sinks"); }
  Support expert_biases() const override { return answer("biases"); }
  Support short_convolution(const ShortConvolution&) const override { return answer("conv"); }
  Support sandwich_norm(int) const override { return answer("sandwich"); }
  Support per_layer_embedding(int) const override { return answer("ple"); }
  Support delta_net(const DeltaNet&) const override { return answer("delta"); }
  Support moe(const Moe&, int) const override { return answer("moe"); }
  Support latent_attention(const LatentLayer&, const Tensor&) const override {
    return answer("latent");
  }
  Support hyper_connections(int) const override { return answer("hyper"); }
  Support draft_head(int, int) const override { return answer("head"); }

 private:
  Support answer(const std::string& question, size_t workspace = 5) const {
    return {question == refused_ ? "no " + question : "", workspace};
  }

  std::string refused_;
};

struct Model {
  std::string architecture;
  std::vector<std::string> questions;  // that its dry run must ask
  std::vector<std::string> markers;    // tensors that select a variant
  std::map<std::string, uint32_t> keys;
};

Footprint dry_run(const std::string& path, const BackendTraits& traits) {
  const GgufFile file(path);
  Loader loader(file, traits);
  if (is_drafter(file.metadata())) {
    load_drafter(loader, nullptr);
  } else {
    load_target(loader);
  }
  return loader.footprint();
}

std::string refusal(const std::string& path, const BackendTraits& traits) try {
  dry_run(path, traits);
  return {};
} catch (const Error& error) {
  return error.what();
}

// Writes a one-layer model. Its tensors are added and reshaped as the loader's errors ask.
void write_model(Model model, const std::string& path) {
  model.keys.insert({{"block_count", 1},
                     {"context_length", 64},
                     {"embedding_length", kSize},
                     {"feed_forward_length", kSize},
                     {"attention.head_count", 1},
                     {"attention.layer_norm_rms_epsilon", 0},
                     {"expert_count", 2},
                     {"expert_used_count", 1}});
  std::map<std::string, std::array<uint64_t, 3>> shapes;
  for (const std::string& name : model.markers) shapes[name] = {kSize, kSize, 1};
  while (true) {
    smoke::GgufWriter writer;
    writer.add_text("general.architecture", model.architecture);
    for (const auto& [key, value] : model.keys)
      writer.add_integer(model.architecture + "." + key, value);
    writer.add_integer("tokenizer.ggml.mask_token_id", 0);
    writer.add_integers("dflash.target_layers", {1});
    writer.add_flags("gemma4.attention.sliding_window_pattern", {false});
    for (const auto& [name, shape] : shapes) {
      writer.add_tensor(name, shape[0], std::vector<float>(shape[0] * shape[1] * shape[2]),
                        shape[2]);
    }
    writer.write(path);

    const std::string error = refusal(path, FakeTraits());
    if (error.empty()) return;
    const size_t named = error.find("tensor "), wanted = error.find("call for [");
    if (wanted == std::string::npos &&
        (named == std::string::npos || !error.ends_with("is missing")))
      throw std::runtime_error(error);
    std::string name;
    std::istringstream(error.substr(named + 7)) >> name;
    auto& shape = shapes[name] = {kSize, kSize, 1};
    char separator = 0;
    if (wanted != std::string::npos) {
      std::istringstream(error.substr(wanted + 10)) >> shape[0] >> separator >> shape[1] >>
          separator >> shape[2];
      shape[2] = std::max<uint64_t>(shape[2], 1);
    }
  }
}

void expect(bool holds, const std::string& problem) {
  if (!holds) throw std::runtime_error(problem);
}

void check(const std::string& path) {
  const std::string router = "blk.0.ffn_gate_inp.weight";
  const Model models[] = {
      {"llama", {"matmul", "attention", "sampling"}},
      {"qwen3moe", {"matmul", "attention", "sampling", "moe"}, {router}},
      {"qwen2", {"matmul", "attention", "sampling", "scales"}, {"blk.0.ffn_down.scale"}},
      {"mistral3",
       {"matmul", "attention", "sampling", "temperature"},
       {},
       {{"attention.temperature_scale", 1}, {"rope.scaling.original_context_length", 8}}},
      {"gpt-oss", {"matmul", "attention", "sampling", "moe", "sinks", "biases"}, {router}},
      {"lfm2",
       {"matmul", "sampling", "conv"},
       {},
       {{"attention.head_count_kv", 0}, {"shortconv.l_cache", 3}}},
      {"qwen35",
       {"matmul", "sampling", "delta"},
       {},
       {{"ssm.conv_kernel", 4},
        {"ssm.group_count", 1},
        {"ssm.time_step_rank", 1},
        {"ssm.state_size", kSize}}},
      {"gemma4",
       {"matmul", "attention", "sampling", "sandwich", "ple"},
       {},
       {{"attention.sliding_window", 8}, {"embedding_length_per_layer_input", kSize}}},
      {"deepseek4",
       {"matmul", "sampling", "moe", "latent", "hyper"},
       {},
       {{"attention.key_length", kSize},
        {"attention.q_lora_rank", kSize},
        {"attention.compress_ratios", 0},
        {"attention.sliding_window", 8},
        {"attention.output_group_count", 1},
        {"attention.output_lora_rank", kSize},
        {"rope.dimension_count", 8},
        {"hyper_connection.count", 4},
        {"hyper_connection.epsilon", 0},
        {"hyper_connection.sinkhorn_iterations", 1},
        {"swiglu_clamp_exp", 0},
        {"expert_weights_scale", 1}}},
      {"dflash", {"matmul", "attention"}},
      {"dflash", {"matmul", "attention", "head"}, {"markov_w1.weight"}},
  };
  for (const Model& model : models) {
    write_model(model, path);
    for (const char* question :
         {"matmul", "attention", "sampling", "sandwich", "ple", "delta", "moe", "latent", "hyper",
          "head", "scales", "temperature", "sinks", "biases", "conv"}) {
      const std::string error = refusal(path, FakeTraits(question));
      const bool needed = std::ranges::count(model.questions, question) > 0;
      expect(needed ? error.ends_with(concat(" cannot run on fake: no ", question)) : error.empty(),
             concat(model.architecture, " without ", question, " gave '", error, "'"));
    }
  }

  // A tied Llama layer has eight matrices and three Activations.
  write_model(models[0], path);
  const Footprint footprint = dry_run(path, FakeTraits());
  expect(footprint.weights == 8000 && footprint.buffers >> 40 == 3 && footprint.workspace == 777,
         concat("the footprint is ", footprint.weights, ", ", footprint.buffers, " and ",
                footprint.workspace));
}

}  // namespace
}  // namespace draftline

int main() {
  const auto path = std::filesystem::temp_directory_path() /
                    draftline::concat("draftline-traits-", getpid(), ".gguf");
  int status = 0;
  try {
    draftline::check(path);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    status = 1;
  }
  std::filesystem::remove(path);
  return status;
}
