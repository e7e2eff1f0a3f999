// Allocates and copies one sequence's recurrent state and its log of recent inputs. RecurrentView
// (ops/batch.h) says how ops use them.
#include "cache/recurrent_state.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace draftline {

RecurrentState::Sizes::Sizes(const StateLayout& layout) {
  for (const RecurrentLayout& layer : layout.recurrent_layouts) {
    state += layer.state_bytes;
    slot += layer.input_bytes;
    history = std::max(history, layer.history);
  }
}

// Powers of two, so that a draft which lengthens row by row seldom moves the log.
int RecurrentState::Sizes::slots(int undo) const {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(undo))) + history;
}

RecurrentState::RecurrentState(Backend& backend, PagePool pool, const StateLayout& layout)
    : backend_(backend), pool_(std::move(pool)), layout_(layout), sizes_(layout) {}

size_t RecurrentState::max_bytes(const StateLayout& layout, int undo, int snapshots) {
  const Sizes sizes(layout);
  return sizes.state + sizes.slots(undo) * sizes.slot + snapshots * sizes.snapshot(undo);
}

// Allocates what is missing. A log that has to grow keeps its inputs before `end`.
void RecurrentState::reserve(int undo, int end) {
  if (!state_) state_ = allocate(sizes_.state);
  if (const int slots = sizes_.slots(undo); slots > slots_) {
    Block log = allocate(slots * sizes_.slot);
    if (log_) {
      copy_inputs(position_ - sizes_.history, end, log->data(), slots, log_->data(), slots_);
    }
    log_ = std::move(log);
    slots_ = slots;
  }
}

size_t RecurrentState::growth(int undo) const {
  return (state_ ? 0 : sizes_.state) + std::max(sizes_.slots(undo) - slots_, 0) * sizes_.slot;
}

RecurrentView RecurrentState::prepare(int begin, int end, int undo) {
  if (empty()) return {};
  reserve(undo, begin);
  const int from = std::exchange(position_, std::max(position_, end - undo));
  return {state_->data(), log_->data(), sizes_.slot, slots_, from, position_};
}

void RecurrentState::copy_inputs(int begin, int end, std::byte* to, int to_slots,
                                 const std::byte* from, int from_slots) const {
  for (int position = std::max(begin, 0); position < end; ++position) {
    backend_.copy(to + position % to_slots * sizes_.slot,
                  from + position % from_slots * sizes_.slot, sizes_.slot);
  }
}

Block RecurrentState::snapshot(int end) const {
  if (empty()) return {};
  Block copy = allocate(sizes_.snapshot(end - position_));
  backend_.copy(copy->data(), state_->data(), sizes_.state);
  copy_inputs(position_ - sizes_.history, end, copy->data() + sizes_.state,
              sizes_.history + end - position_, log_->data(), slots_);
  return copy;
}

void RecurrentState::restore(const Block& snapshot, int position, int end) {
  position_ = 0;
  if (!snapshot) return;
  reserve(end - position, 0);
  position_ = position;
  const auto slots = static_cast<int>((snapshot->bytes() - sizes_.state) / sizes_.slot);
  backend_.copy(state_->data(), snapshot->data(), sizes_.state);
  copy_inputs(position - sizes_.history, end, log_->data(), slots_, snapshot->data() + sizes_.state,
              slots);
}

void RecurrentState::clear() {
  state_.reset();
  log_.reset();
  slots_ = position_ = 0;
}

// position() depends on how the state was reached, so the log is replayed on a copy up to `length`.
void RecurrentState::read(int length, std::vector<uint16_t>& out) const {
  if (empty() || length == 0) return;
  const Memory replayed = backend_.allocate(sizes_.state);
  backend_.copy(replayed.get(), state_->data(), sizes_.state);
  const RecurrentView state_view{replayed.get(), log_->data(), sizes_.slot,
                                 slots_,         position_,    length};
  const SequenceSlice slice{.position = length, .state_view = state_view};
  const Buffer<SequenceSlice> slices(backend_, std::span(&slice, 1));
  const ForwardBatch batch{.slice_count = 1, .slices = slices.data()};

  const auto append = [&](const std::byte* device, size_t bytes) {
    const auto* host = static_cast<const uint16_t*>(backend_.fetch(device, bytes));
    const size_t count = bytes / sizeof(uint16_t);
    out.insert(out.end(), host, host + count);
  };
  for (size_t i = 0; i < layout_.recurrent_layouts.size(); ++i) {
    const RecurrentLayout& layer = layout_.recurrent_layouts[i];
    layout_.replay_logs[i](backend_, layer, batch);
    append(layer.state(state_view), layer.state_bytes);
    for (int position = std::max(length - layer.history, 0); position < length; ++position) {
      append(layer.input(state_view, position), layer.input_bytes);
    }
  }
}

}  // namespace draftline
