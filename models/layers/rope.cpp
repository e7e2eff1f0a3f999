// Computes RoPE's frequencies and attention factor for each type of scaling.
#include "models/layers/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "model/target.h"

namespace draftline {
namespace {

constexpr double kTiny = 1e-6;

// Each key must have been read, or be one that a file may carry for another type of scaling.
void refuse_unknown_scaling(const Metadata& keys, const std::string& scaling) {
  constexpr std::string_view kKnown[] = {"finetuned",      "yarn_beta_fast",
                                         "yarn_beta_slow", "yarn_attn_factor",
                                         "yarn_truncate",  "original_context_length"};
  for (const auto& [key, value] : keys.entries()) {
    if (key.starts_with(scaling) && !keys.was_read(key) &&
        std::ranges::count(kKnown, key.substr(scaling.size())) == 0) {
      keys.refuse(Fault::Unsupported, "the key ", key, " is not supported");
    }
  }
}

double read_scaling_factor(const Metadata& keys, const std::string& prefix) {
  return keys.real(prefix + "rope.scaling.factor", kTiny,
                   keys.real(prefix + "rope.scale_linear", kTiny, 1));
}

int read_original_context(const Metadata& keys, const std::string& scaling) {
  return keys.integer(scaling + "original_context_length", 1, std::numeric_limits<int>::max());
}

// YaRN's multiplier of the cosine and the sine. Checkpoints state it in two ways: transformers'
// `attention_factor` replaces the default, and the `attn_factor` of YaRN's authors multiplies it.
// draftline's converter stores the result. llama.cpp's stores either value as it stands, and is
// known by the size label that it adds. Its value is an `attn_factor`, unless it spells out the
// default.
double read_attention_factor(const Metadata& keys, const std::string& scaling, double factor) {
  const double growth = 0.1 * std::log(std::max(factor, 1.0));
  // transformers' `mscale_all_dim`. Other architectures' files mean something else by this key.
  const bool mistral = keys.text("general.architecture") == "mistral3";
  const double all_dim = mistral ? keys.real(scaling + "yarn_log_multiplier", 0, 0) : 0;
  const double standard = (1 + growth) / (1 + all_dim * growth);
  const double stored = keys.real(scaling + "yarn_attn_factor", kTiny, standard);
  const bool multiplies = keys.has("general.size_label") && std::abs(stored - standard) > 1e-3;
  return multiplies ? stored * standard : stored;
}

// Pairs that rotate many times within the original context keep their frequency, pairs that rotate
// less than once are slowed by the whole factor, and those between are blended.
void apply_yarn(const Metadata& keys, const std::string& scaling, double base, double factor,
                std::vector<double>& frequencies) {
  const double dimensions = 2.0 * static_cast<double>(frequencies.size());
  const int context = read_original_context(keys, scaling);
  const auto pair_with = [&](double rotations) {
    return dimensions * std::log(context / (2 * std::numbers::pi * rotations)) /
           (2 * std::log(base));
  };
  const double fast = keys.real(scaling + "yarn_beta_fast", kTiny, 32);
  const double slow = keys.real(scaling + "yarn_beta_slow", kTiny, 1);
  // gpt-oss was trained without rounding the bounds, and its early files do not say so.
  const bool whole =
      keys.flag(scaling + "yarn_truncate", keys.text("general.architecture") != "gpt-oss");
  const double first = pair_with(fast), last = pair_with(slow);
  const double low = std::max(0.0, whole ? std::floor(first) : first);
  const double high = std::min(dimensions - 1, whole ? std::ceil(last) : last);
  for (size_t j = 0; j < frequencies.size(); ++j) {
    const double ramp = (static_cast<double>(j) - low) / std::max(high - low, 0.001);
    frequencies[j] *= std::lerp(1.0, 1 / factor, std::clamp(ramp, 0.0, 1.0));
  }
}

void divide(Loader& loader, std::vector<double>& frequencies, const std::string& tensor) {
  const auto divisors = loader.host_vector(tensor, static_cast<int>(frequencies.size()));
  for (size_t j = 0; j < frequencies.size(); ++j) frequencies[j] /= divisors[j];
}

// LongRoPE has divisors for sequences within the original context, and others for longer ones.
// Switching as a sequence grows would make its earlier logits depend on its length, so the context
// that the file states decides. Returns the attention factor.
double apply_longrope(Loader& loader, const std::string& prefix, std::vector<double>& frequencies) {
  const Metadata& keys = loader.keys();
  const std::string scaling = prefix + "rope.scaling.";
  const bool extended = read_context_length(keys, prefix) > read_original_context(keys, scaling);
  divide(loader, frequencies, extended ? "rope_factors_long.weight" : "rope_factors_short.weight");
  loader.skip("rope_factors_");
  return keys.real(scaling + "attn_factor", kTiny, 1);
}

double read_base(const Metadata& keys, const std::string& key) {
  return keys.real(key, 1 + kTiny, 10000);
}

std::vector<double> plain_frequencies(const Metadata& keys, const std::string& dimension_key,
                                      int head_size, double base) {
  const int dimensions = keys.integer(dimension_key, 2, head_size, head_size);
  if (dimensions % 2 != 0) keys.refuse(Fault::Format, dimension_key, " is odd");
  std::vector<double> frequencies(dimensions / 2);
  for (int j = 0; j < dimensions / 2; ++j) frequencies[j] = std::pow(base, -2.0 * j / dimensions);
  return frequencies;
}

Rope upload(Loader& loader, const std::vector<double>& frequencies, bool interleaved,
            double attention_factor) {
  const std::vector<float> rounded(frequencies.begin(), frequencies.end());
  return {loader.constants(rounded), static_cast<int>(rounded.size()), interleaved,
          static_cast<float>(attention_factor)};
}

}  // namespace

// Model cards add YaRN to a config and leave its context length as it was.
int read_context_length(const Metadata& keys, const std::string& prefix) {
  const int stated = keys.integer(prefix + "context_length", 1, kMaxContext);
  const std::string scaling = prefix + "rope.scaling.";
  if (keys.text(scaling + "type", "none") != "yarn") return stated;
  const double extended = read_scaling_factor(keys, prefix) * read_original_context(keys, scaling);
  return static_cast<int>(std::clamp<double>(extended, stated, kMaxContext));
}

Rope load_rope(Loader& loader, const std::string& prefix, int head_size, bool interleaved,
               const std::string& base_key) {
  const Metadata& keys = loader.keys();
  const double base = read_base(keys, prefix + base_key);
  auto frequencies = plain_frequencies(keys, prefix + "rope.dimension_count", head_size, base);
  if (loader.has("rope_freqs.weight")) divide(loader, frequencies, "rope_freqs.weight");

  const std::string scaling = prefix + "rope.scaling.";
  const std::string type =
      keys.text(scaling + "type", loader.has("rope_factors_long.weight") ? "longrope" : "linear");
  const double factor = read_scaling_factor(keys, prefix);
  double attention_factor = 1;
  if (type == "linear") {
    for (double& frequency : frequencies) frequency /= factor;
  } else if (type == "yarn") {
    apply_yarn(keys, scaling, base, factor, frequencies);
    attention_factor = read_attention_factor(keys, scaling, factor);
  } else if (type == "longrope") {
    attention_factor = apply_longrope(loader, prefix, frequencies);
  } else if (type != "none") {
    keys.refuse(Fault::Unsupported, "RoPE scaling of type '", type, "' is not supported");
  }
  refuse_unknown_scaling(keys, scaling);
  return upload(loader, frequencies, interleaved, attention_factor);
}

QueryTemperature read_query_temperature(const Metadata& keys, const std::string& prefix) {
  const double beta = keys.real(prefix + "attention.temperature_scale", 0, 0);
  if (beta == 0) return {};
  return {static_cast<float>(beta), read_original_context(keys, prefix + "rope.scaling.")};
}

Rope load_plain_rope(Loader& loader, const std::string& base_key, const std::string& dimension_key,
                     int head_size, bool interleaved) {
  const Metadata& keys = loader.keys();
  const double base = read_base(keys, base_key);
  return upload(loader, plain_frequencies(keys, dimension_key, head_size, base), interleaved, 1);
}

}  // namespace draftline
