#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "engine/generation.h"

namespace draftline {

// The requests that have yet to start, under fair queuing. A lane holds the requests of one scope
// that are of about one size, in order of arrival. The lane with the fewest active requests goes
// next, so neither another client's backlog nor longer work holds a request up, and none starves.
class RequestQueue {
 public:
  struct Lane {
    std::string scope;
    int reply_size;  // max_tokens, in powers of four
    bool long_prompt;

    bool is_short() const;
    auto operator<=>(const Lane&) const = default;
  };
  struct Next {
    std::shared_ptr<Generation> generation;
    Lane lane;  // in which it counts as active until leave()
  };
  // Which lanes may start a request.
  enum class Eligible { All, Idle, IdleAndShort };

  void push(std::shared_ptr<Generation> generation);
  std::optional<Next> pop(Eligible eligible);
  void leave(const Lane& lane);

 private:
  struct Queued {
    std::shared_ptr<Generation> generation;
    uint64_t arrival;
  };
  void drop_cancelled();

  std::map<Lane, std::deque<Queued>> queued_;
  std::map<Lane, int> active_;
  uint64_t arrivals_ = 0;
  uint64_t sweep_at_ = 0;  // the arrival at which cancelled requests are next dropped
};

}  // namespace draftline
