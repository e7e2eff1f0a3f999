// The library's entry point, and the only code that names every device and every architecture.
// The rest of cpp/ knows them by interface alone.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/decode_loop.h"
#include "engine/scheduler.h"
#include "gguf/gguf_file.h"
#include "speculate/model_proposer.h"

namespace draftline {

struct DeviceOptions {
  std::string device = "auto";  // "cpu", "cuda", or "auto": CUDA if it can be used
  int threads = 0;              // of the CPU back end; 0 is all that the process may use
  // The CPU's instruction set, or on CUDA "sm80" (nothing newer than Ampere has) or "eager" (no
  // CUDA graphs). Empty is the fastest.
  std::string kernels;
  KvType kv_type = KvType::F16;
  std::optional<size_t> gpu_memory;  // the most bytes to allocate on a GPU
  // The tokens of KV cache that a GPU must have room for, even if weights are offloaded to make it.
  std::optional<int> context;
};

// Why CUDA cannot be used; empty if it can.
std::string cuda_unavailable_reason();
std::vector<std::string> cpu_kernels();
int default_threads();
std::unique_ptr<Backend> open_backend(const DeviceOptions& options);
// Measures the bytes per second at which the device reads its memory.
double read_bandwidth(const DeviceOptions& options);

struct DrafterSource {
  const GgufFile* file = nullptr;     // null for no drafter; the target's own for its MTP head
  DraftOptions options;               // for a block drafter or an MTP head
  std::optional<TokenMap> token_map;  // if set, the file is an ordinary model
  bool optional = false;  // if so, it is refused where it alone would have the target offloaded
};

// A model that does not fit a GPU is offloaded. A dry run comes first, so a faulty file or a model
// that still does not fit is refused before any weight is moved. The files are not needed
// afterwards.
std::shared_ptr<Engine> load_engine(const std::shared_ptr<Backend>& backend, const GgufFile& target,
                                    DrafterSource drafter = {}, KvType kv_type = KvType::F16,
                                    std::optional<int> context = {});
std::shared_ptr<Engine> load_engine(const DeviceOptions& device, const GgufFile& target,
                                    DrafterSource drafter = {});

struct Fit {
  std::string device;
  size_t free_bytes;
  size_t needed_bytes;  // with a short context
  int context;          // the model's own
  int longest_context;  // that the free memory holds; 0 if the model would not load
  Offloaded offloaded;
};

// What load_engine's dry run would find, with either kind of drafter or none.
Fit fit(const DeviceOptions& device, const GgufFile& target, const GgufFile* drafter);

struct ModelDescription : ModelShape {
  std::string role;  // "target", "drafter" or "MTP head"
  std::string architecture;
  std::vector<int> aux_depths;  // of the target's hidden states that a drafter reads
  int block_size = 0;
  size_t cpu_weight_bytes = 0;
  size_t cuda_weight_bytes = 0;
};

bool is_block_drafter(const GgufFile& file);
bool has_mtp_head(const GgufFile& file);
bool is_mtp_sidecar(const GgufFile& file);
// Checks a file as loading it would, without touching its weights.
ModelDescription describe(const GgufFile& file, KvType kv_type = KvType::F16);

}  // namespace draftline
