// Ollama's GGUF dialect. Its exports also hold a multimodal model's vision and audio encoders, and
// have other names for some keys and tensors.
#pragma once

#include "model/loader.h"

namespace draftline {

// Makes a target from Ollama read like llama.cpp's. Other files are left as they are.
void translate_ollama(Loader& loader);

}  // namespace draftline
