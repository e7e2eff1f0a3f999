#include "models/registry.h"

#include <algorithm>

#include "models/dialects/deepseek4_file.h"
#include "models/dialects/draft_file.h"
#include "models/dialects/ollama_file.h"
#include "models/drafters/dflash.h"
#include "models/drafters/mtp.h"
#include "models/targets/deepseek4.h"
#include "models/targets/gemma3.h"
#include "models/targets/gemma4.h"
#include "models/targets/lfm2.h"
#include "models/targets/llama.h"
#include "models/targets/qwen35.h"
#include "models/unsupported_keys.h"

namespace draftline {
namespace {

struct Architecture {
  std::string_view name;
  std::unique_ptr<Target> (*load)(Loader&, const std::string& prefix);  // the prefix of its keys
};

template <const LlamaFamily& kFamily>
std::unique_ptr<Target> llama_like(Loader& loader, const std::string& prefix) {
  return load_llama(loader, prefix, kFamily);
}

constexpr LlamaFamily kLlama{.interleaved_rope = true, .sliding_window = true};
constexpr LlamaFamily kMistral3{
    .interleaved_rope = true, .sliding_window = true, .query_temperature = true};
constexpr LlamaFamily kSmolLm3{.interleaved_rope = true, .nope_interval = 4};
constexpr LlamaFamily kPhi3{.sliding_window = true};
constexpr LlamaFamily kQwen2{};
constexpr LlamaFamily kQwen3{.qk_norm = LlamaFamily::QkNorm::Yes};
constexpr LlamaFamily kGlm4Moe{
    .qk_norm = LlamaFamily::QkNorm::InSomeModels,
    .ffn = {"post_attention_norm",
            {.scoring = Scoring::Sigmoid, .shared = MoeConfig::Shared::Plain}}};
constexpr LlamaFamily kGptOss{
    .sliding_window = true,
    .window_period = 2,
    .sinks = true,
    .ffn = {"post_attention_norm",
            {.gating = {.slope = 1.702F, .limit = 7, .offset = 1}, .biased = true}}};

constexpr Architecture kTargets[] = {
    {"llama", llama_like<kLlama>},
    {"mistral3", llama_like<kMistral3>},
    {"smollm3", llama_like<kSmolLm3>},
    {"phi3", llama_like<kPhi3>},
    {"qwen2", llama_like<kQwen2>},
    {"qwen3", llama_like<kQwen3>},
    {"qwen3moe", llama_like<kQwen3>},
    {"qwen3vl", llama_like<kQwen3>},  // on text, its M-RoPE is plain RoPE
    {"qwen3vlmoe", llama_like<kQwen3>},
    {"glm4moe", llama_like<kGlm4Moe>},
    {"gpt-oss", llama_like<kGptOss>},
    {"qwen3next", load_qwen35},
    {"qwen35", load_qwen35},
    {"qwen35moe", load_qwen35},
    {"gemma3", load_gemma3},
    {"gemma4", load_gemma4},
    {"lfm2", load_lfm2},
    {"lfm2moe", load_lfm2},
    {"deepseek4", load_deepseek4},
};

std::string architecture_of(const Metadata& keys) { return keys.text("general.architecture"); }

}  // namespace

bool is_drafter(const Metadata& keys) {
  return architecture_of(keys) == "dflash" || is_lucebox(keys) || is_ds4_drafter(keys);
}

std::unique_ptr<Target> load_target(Loader& loader) {
  const Metadata& keys = loader.keys();
  if (is_drafter(keys)) keys.refuse(Fault::Mismatch, "this is a drafter, not a target model");
  if (mtp_place(loader) == MtpPlace::Sidecar) {
    keys.refuse(Fault::Mismatch, "this is an MTP head, which can only draft for its target model");
  }
  translate_ollama(loader);
  const std::string name = architecture_of(keys);
  const auto* found = std::ranges::find(kTargets, name, &Architecture::name);
  if (found == std::end(kTargets)) {
    std::string known;
    for (const Architecture& each : kTargets) known += concat(known.empty() ? "" : ", ", each.name);
    keys.refuse(Fault::Unsupported, "the architecture '", name, "' is not supported (", known,
                " are)");
  }
  refuse_extensions(keys);
  if (!keys.flag(name + ".attention.causal", true)) {
    keys.refuse(Fault::Unsupported, "its attention is not causal, so it cannot generate text");
  }
  std::unique_ptr<Target> target = found->load(loader, name + ".");
  refuse_unread_keys(keys, name + ".", target->shape().context);
  loader.refuse_leftovers();
  return target;
}

std::unique_ptr<DraftModel> load_drafter(Loader& loader, const Target* target,
                                         const DraftOptions& options) {
  const Metadata& keys = loader.keys();
  if (!is_drafter(keys)) {
    keys.refuse(Fault::Unsupported, "the architecture '", architecture_of(keys),
                "' is not supported as a drafter (dflash is)");
  }
  refuse_extensions(keys);
  if (is_lucebox(keys)) {
    translate_lucebox(loader, target);
  } else if (is_ds4_drafter(keys)) {
    translate_ds4_drafter(loader, target);
  }
  override_keys(loader, options);
  std::unique_ptr<DraftModel> drafter = load_dflash(loader, target, options);
  loader.refuse_leftovers();
  return drafter;
}

MtpPlace mtp_place(const TensorReader& file) {
  if (!holds_mtp_head(file)) return MtpPlace::None;
  const bool embedded = !is_gemma4_assistant(file.keys()) && file.has("blk.0.attn_norm.weight");
  return embedded ? MtpPlace::Embedded : MtpPlace::Sidecar;
}

std::unique_ptr<MtpHead> load_mtp_head(Loader& loader, const Target* target,
                                       const DraftOptions& options) {
  refuse_extensions(loader.keys());
  std::unique_ptr<MtpHead> head = load_mtp(loader, target, options);
  loader.refuse_leftovers();
  return head;
}

}  // namespace draftline
