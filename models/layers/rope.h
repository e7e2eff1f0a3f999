#pragma once

#include <string>

#include "model/loader.h"

namespace draftline {

// Reads the `<prefix>rope.*` keys and the rope_freqs tensor: plain, linear, YaRN or Llama 3.
Rope load_rope(Loader& loader, const std::string& prefix, int head_size, bool interleaved,
               const std::string& base_key = "rope.freq_base");

// For layers that turn at rates of their own, which nothing scales. The keys are given in full.
Rope load_plain_rope(Loader& loader, const std::string& base_key, const std::string& dimension_key,
                     int head_size, bool interleaved);

}  // namespace draftline
