#include "engine/request_queue.h"

#include <algorithm>
#include <bit>

namespace draftline {
namespace {

// Above this, max_tokens says little about how long a reply will be.
constexpr unsigned kLongReply = 1024;
constexpr unsigned kShortReply = 31;

int reply_size(unsigned tokens) {
  return static_cast<int>(std::bit_width(std::min(tokens, kLongReply))) / 2;
}

}  // namespace

bool RequestQueue::Lane::is_short() const {
  return !long_prompt && reply_size <= draftline::reply_size(kShortReply);
}

void RequestQueue::push(std::shared_ptr<Generation> generation) {
  if (arrivals_ >= sweep_at_) drop_cancelled();
  const Lane lane{generation->scope(), reply_size(generation->remaining()),
                  generation->prompt().size() > kMaxRows};
  queued_[lane].push_back({std::move(generation), arrivals_++});
}

// A sweep for every arrival would make a long queue quadratic.
void RequestQueue::drop_cancelled() {
  sweep_at_ = arrivals_ + 1;
  for (auto& [lane, requests] : queued_) {
    std::erase_if(requests,
                  [](const Queued& each) { return each.generation->finish() != Finish::Running; });
    sweep_at_ += requests.size();
  }
  std::erase_if(queued_, [](const auto& lane) { return lane.second.empty(); });
}

std::optional<RequestQueue::Next> RequestQueue::pop(Eligible eligible) {
  while (true) {
    auto best = queued_.end();
    std::pair<int, uint64_t> best_rank;
    for (auto each = queued_.begin(); each != queued_.end(); ++each) {
      const auto active = active_.find(each->first);
      const std::pair rank{active == active_.end() ? 0 : active->second,
                           each->second.front().arrival};
      if (eligible != Eligible::All && rank.first > 0) continue;
      if (eligible == Eligible::IdleAndShort && !each->first.is_short()) continue;
      if (best == queued_.end() || rank < best_rank) best = each, best_rank = rank;
    }
    if (best == queued_.end()) return {};
    Next next{std::move(best->second.front().generation), best->first};
    best->second.pop_front();
    if (best->second.empty()) queued_.erase(best);
    if (next.generation->finish() != Finish::Running) continue;
    ++active_[next.lane];
    return next;
  }
}

void RequestQueue::leave(const Lane& lane) {
  if (--active_[lane] == 0) active_.erase(lane);
}

}  // namespace draftline
