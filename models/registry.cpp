#include <algorithm>

#include "models/dialects/deepseek4_file.h"
#include "models/dialects/draft_file.h"
#include "models/drafters/dflash.h"
#include "models/registry.h"
#include "models/targets/deepseek4.h"
#include "models/targets/gemma4.h"
#include "models/targets/llama.h"
#include "models/targets/qwen35.h"

namespace draftline {
namespace {

struct Architecture {
  std::string_view name;
  std::unique_ptr<Target> (*load)(Loader&);
};

constexpr Architecture kTargets[] = {{"llama", load_llama},   {"qwen2", load_qwen2},
                                     {"qwen3", load_qwen3},   {"qwen3moe", load_qwen3moe},
                                     {"qwen35", load_qwen35}, {"qwen35moe", load_qwen35moe},
                                     {"gemma4", load_gemma4}, {"deepseek4", load_deepseek4}};

constexpr int kFormatVersion = 1;

std::string architecture_of(const Metadata& keys) { return keys.text("general.architecture"); }

// Files with these keys load without complaint elsewhere and compute garbage.
void refuse_extensions(const Metadata& keys) {
  const int version = keys.integer("draftline.format_version", 1, 1 << 30, 1);
  if (version > kFormatVersion) {
    keys.refuse(Fault::Unsupported, "its draftline.format_version is ", version,
                "; this release reads up to ", kFormatVersion);
  }
  for (const auto& [key, value] : keys.entries()) {
    if (key.starts_with("prism.hadamard.")) {
      keys.refuse(Fault::Unsupported, "weights in a rotated basis (", key, ") are not supported");
    }
  }
}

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
  std::unique_ptr<Target> target = found->load(loader);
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
