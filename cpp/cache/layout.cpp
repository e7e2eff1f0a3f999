#include "cache/layout.h"

#include <algorithm>
#include <utility>

#include "cache/paged_cache.h"
#include "cache/recurrent_state.h"
#include "core/error.h"

namespace draftline {
namespace {

template <typename Column>
int add_column(StateLayout& layout, std::vector<Column>& list, Column column) {
  const int columns = static_cast<int>(layout.cache.size() + layout.aux_caches.size()) + 1;
  column.table_column = columns - 1;
  list.push_back(column);
  for (Attention& each : layout.cache) each.table_columns = columns;
  for (AuxCache& each : layout.aux_caches) each.table_columns = columns;
  return static_cast<int>(list.size()) - 1;
}

}  // namespace

int StateLayout::declare(const Attention& attention) { return add_column(*this, cache, attention); }

int StateLayout::declare(const AuxCache& aux_cache) {
  return add_column(*this, aux_caches, aux_cache);
}

int StateLayout::declare(RecurrentLayout recurrent_layout, ReplayLog replay_log) {
  if (!recurrent_layouts.empty()) {
    const RecurrentLayout& last = recurrent_layouts.back();
    recurrent_layout.state_offset = last.state_offset + last.state_bytes;
    recurrent_layout.input_offset = last.input_offset + last.input_bytes;
  }
  recurrent_layouts.push_back(recurrent_layout);
  replay_logs.push_back(std::move(replay_log));
  return static_cast<int>(recurrent_layouts.size()) - 1;
}

bool StateLayout::needs_checkpoints() const {
  return !recurrent_layouts.empty() || std::ranges::any_of(cache, &Attention::window) ||
         std::ranges::any_of(aux_caches, &AuxCache::window);
}

size_t StateLayout::target_bytes(int length, int drafts) const {
  return PagedCache::max_bytes(*this, length, max_rows, kCheckpoints) +
         RecurrentState::max_bytes(*this, std::max(drafts + 1, kPromptTail), kCheckpoints);
}

size_t StateLayout::draft_bytes(int length, int block, bool checkpointed) const {
  return PagedCache::max_bytes(*this, length + block, std::max(block, kPromptTail),
                               checkpointed ? kCheckpoints : 0);
}

size_t StateLayout::bytes_per_token() const {
  const auto bytes = [&](int length) { return PagedCache::max_bytes(*this, length, 0, 0); };
  constexpr int kFar = 1 << 30;
  return (bytes(kFar + kPageSize) - bytes(kFar)) / kPageSize;
}

std::vector<StatePart> StateLayout::parts(int length) const {
  std::vector<StatePart> list;
  for (size_t i = 0; i < cache.size(); ++i) {
    const int first = cache[i].first_key(length);
    list.push_back(
        {concat("cache ", i), first, 1, length - first, cache[i].page_bytes() / kPageSize});
  }
  for (size_t i = 0; i < aux_caches.size(); ++i) {
    const auto& [row_bytes, ratio, window, layer, layers] = aux_caches[i];
    const int first = PagedCache::first_visible(window, length) / ratio;
    list.push_back({concat("aux cache ", i), (first + 1) * ratio - 1, ratio, length / ratio - first,
                    static_cast<size_t>(row_bytes)});
  }
  for (size_t i = 0; i < recurrent_layouts.size() && length > 0; ++i) {
    const RecurrentLayout& layer = recurrent_layouts[i];
    const int inputs = std::min(layer.history, length);
    list.push_back({concat("recurrent state ", i), length, 1, 1, layer.state_bytes});
    list.push_back({concat("recurrent inputs ", i), length - inputs, 1, inputs, layer.input_bytes});
  }
  return list;
}

}  // namespace draftline
