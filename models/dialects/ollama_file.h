// Ollama's exports hold a multimodal model's towers too, and name some keys and tensors otherwise.
#pragma once

#include "model/loader.h"

namespace draftline {

// Makes a target from Ollama read like llama.cpp's. Other files are left as they are.
void translate_ollama(Loader& loader);

}  // namespace draftline
