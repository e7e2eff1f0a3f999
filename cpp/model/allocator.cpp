#include "model/allocator.h"

namespace draftline {

void Allocator::require(const Support& support, const std::string& what) {
  if (!support.refusal.empty()) {
    file_keys_.refuse(Fault::Unsupported, what, " cannot run on ", traits_.name(), ": ",
                      support.refusal);
  }
  footprint_.workspace =
      std::max(footprint_.workspace, support.workspace_bytes * (max_rows_ / kMaxRows));
}

ExpertCache* Allocator::expert_cache(size_t bytes, const Experts& like, int layers, int slots) {
  footprint_.weights += bytes;
  if (!backend_) return nullptr;
  return storage_->expert_caches
      .emplace_back(backend_->offloading()->expert_cache(like, layers, slots))
      .get();
}

void Allocator::check_size(size_t values) const {
  constexpr size_t kMaxValues = size_t{1} << 30;  // kernels index buffers with ints
  if (values > kMaxValues) {
    file_keys_.refuse(Fault::Unsupported, "its sizes call for a working buffer of ", values,
                      " values; the limit is ", kMaxValues);
  }
}

std::byte* Allocator::allocate(size_t values, size_t value_bytes) {
  check_size(values);
  footprint_.buffers += values * value_bytes;
  if (!backend_) return nullptr;
  return storage_->buffers.emplace_back(backend_->allocate(values * value_bytes)).get();
}

Activations* Allocator::activations(int width) {
  check_size(static_cast<size_t>(max_rows_) * width);
  footprint_.buffers += traits_.activation_bytes(width) * (max_rows_ / kMaxRows);
  if (!backend_) return nullptr;
  return storage_->activations.emplace_back(backend_->activations(width, max_rows_)).get();
}

float* Allocator::shared_rows(const std::string& role, int width) {
  const auto [entry, fresh] = shared_rows_.try_emplace({role, width});
  if (fresh) entry->second = rows(width);
  return entry->second;
}

Activations* Allocator::shared_activations(const std::string& role, int width) {
  const auto [entry, fresh] = shared_activations_.try_emplace({role, width});
  if (fresh) entry->second = activations(width);
  return entry->second;
}

}  // namespace draftline
