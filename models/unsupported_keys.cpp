#include "models/unsupported_keys.h"

#include <algorithm>
#include <type_traits>

namespace draftline {
namespace {

constexpr int kFormatVersion = 1;

// A key is neutral at either of two values, since llama.cpp also writes 0 for "off". Flags count as
// 0 or 1.
struct ArithmeticKey {
  const char* name;
  double neutral = 0;
  double also_neutral = 0;
};

constexpr ArithmeticKey kModelKeys[] = {
    {"attention.clamp_kqv"},
    {"attention.kv_lora_rank"},
    {"attention.max_alibi_bias"},
    {"attention.output_scale", 1},
    {"attention.rope_pattern", 1, 1},
    {"attention.scale"},
    {"attention.shared_kv_layers"},
    {"attention.temperature_length"},
    {"attention.temperature_scale"},
    {"attention.value_scale", 1},
    {"attn_logit_softcapping"},
    {"embedding_scale", 1},
    {"final_logit_softcapping"},
    {"logit_scale", 1},
    {"residual_scale", 1},
    {"swin_norm"},
    {"use_parallel_residual"},
};

constexpr ArithmeticKey kMoeKeys[] = {
    {"expert_gating_func", 1},  // softmax
    {"expert_group_count", 1},    {"expert_weights_norm", 1, 1}, {"expert_weights_scale", 1},
    {"router_logit_softcapping"}, {"swiglu_clamp_exp"},          {"swiglu_clamp_shexp"},
};

// Whether a number, or every entry of a per-layer array, passes the test. Text never does.
template <typename Test>
bool all_numbers(const Value& value, const Test& test) {
  const auto passes = [&](const auto& entry) {
    if constexpr (std::is_convertible_v<decltype(entry), double>) return test(entry);
    return false;
  };
  return std::visit(
      [&]<typename T>(const T& held) {
        if constexpr (requires { held.capacity(); }) {
          return std::all_of(held.begin(), held.end(), passes);
        } else {
          return passes(held);
        }
      },
      value);
}

}  // namespace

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

void refuse_unread_keys(const Metadata& keys, const std::string& prefix, int context) {
  const auto check = [&](const char* name, const auto& is_neutral) {
    const std::string key = prefix + name;
    if (!keys.has(key) || keys.was_read(key) || all_numbers(*keys.find(key), is_neutral)) return;
    keys.refuse(Fault::Unsupported, "the key ", key,
                " changes the model's arithmetic, and is not supported in this architecture");
  };
  const auto check_all = [&](const auto& table) {
    for (const ArithmeticKey& key : table) {
      check(key.name,
            [&](double value) { return value == key.neutral || value == key.also_neutral; });
    }
  };
  check("attention.sliding_window", [&](double size) { return size == 0 || size >= context; });
  check_all(kModelKeys);
  if (keys.was_read(prefix + "expert_count")) check_all(kMoeKeys);
}

}  // namespace draftline
