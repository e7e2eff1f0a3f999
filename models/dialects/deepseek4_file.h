// ds4's support file for DeepSeek-V4's DSpark, which keeps the checkpoint's names and leaves the
// sizes of its layers to the target's file.
#pragma once

#include "model/draft_model.h"
#include "model/loader.h"

namespace draftline {

bool is_ds4_drafter(const Metadata& keys);
// Makes it read as llama.cpp's converter would have written it.
void translate_ds4_drafter(Loader& loader, const Target* target);

}  // namespace draftline
