// Turns a file's RoPE keys into frequencies, and into the context length that they allow.
#pragma once

#include <string>

#include "model/loader.h"

namespace draftline {

// `<prefix>context_length`, or the length that YaRN extends the model to if that is more.
int read_context_length(const Metadata& keys, const std::string& prefix);

// Reads the `<prefix>rope.*` keys and tensors: plain, linear, YaRN, Llama 3 or LongRoPE.
Rope load_rope(Loader& loader, const std::string& prefix, int head_size, bool interleaved,
               const std::string& base_key = "rope.freq_base");

// Mistral 3's, whose steps are as long as the context before YaRN.
QueryTemperature read_query_temperature(const Metadata& keys, const std::string& prefix);

// For layers with a base of their own, and no scaling. The keys are given in full.
Rope load_plain_rope(Loader& loader, const std::string& base_key, const std::string& dimension_key,
                     int head_size, bool interleaved);

}  // namespace draftline
