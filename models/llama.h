// Llama and its dense Qwen relatives, which differ only in RoPE's pairing and in QK-norm.
#pragma once

#include "models/model.h"

namespace draftline {

std::unique_ptr<Target> load_llama(Loader& loader);
std::unique_ptr<Target> load_qwen2(Loader& loader);
std::unique_ptr<Target> load_qwen3(Loader& loader);

}  // namespace draftline
