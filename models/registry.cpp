#include "models/registry.h"

#include <algorithm>

#include "models/dialects/deepseek4_file.h"
#include "models/dialects/draft_file.h"
#include "models/drafters/dflash.h"
#include "models/targets/deepseek4.h"
#include "models/targets/gemma4.h"
#include "models/targets/llama.h"
#include "models/targets/qwen35.h"
#include "models/unsupported_keys.h"

namespace draftline {
namespace {

struct Architecture {
  std::string_view name;
  std::unique_ptr<Target> (*load)(Loader&, const std::string& prefix);  // the prefix of its keys
};

template <LlamaFamily kFamily>
std::unique_ptr<Target> llama_like(Loader& loader, const std::string& prefix) {
  return load_llama(loader, prefix, kFamily);
}

constexpr Architecture kTargets[] = {
    {"llama", llama_like<LlamaFamily{.interleaved_rope = true, .sliding_window = true}>},
    {"smollm3", llama_like<LlamaFamily{.interleaved_rope = true, .nope_interval = 4}>},
    {"qwen2", llama_like<LlamaFamily{}>},
    {"qwen3", llama_like<LlamaFamily{.qk_norm = true}>},
    {"qwen3moe", llama_like<LlamaFamily{.qk_norm = true}>},
    {"qwen35", load_qwen35},
    {"qwen35moe", load_qwen35},
    {"gemma4", load_gemma4},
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

}  // namespace draftline
