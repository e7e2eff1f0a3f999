#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/session.h"

namespace draftline {

enum class Finish { Running, Stop, Length };

struct GenerationOptions {
  int max_tokens = 256;
  Sampling sampling;
  std::vector<int32_t> end_tokens;
};

struct GenerationStats {
  int reused_tokens = 0;
  int passes = 0;  // verifying passes
  // By draft position: how often a draft was made, and how often accepted.
  std::vector<int> drafted, accepted;
  double prefill_seconds = 0;
  double decode_seconds = 0;
};

// The decode loop, for one reply. Plain decoding is the same loop with drafts of length zero.
class Generation {
 public:
  // Checks everything before it changes the session.
  Generation(std::shared_ptr<Session> session, std::span<const int32_t> prompt,
             GenerationOptions options);

  // Runs at least one pass, and more until `seconds` are up or the reply ends. Returns the new
  // tokens; an end token is the last of them.
  std::vector<int32_t> advance(double seconds);

  // Ends the reply, and takes the last `surplus` tokens of the latest pass back from the session
  // and the statistics.
  void stop(int surplus);

  Finish finish() const { return finish_; }
  const GenerationStats& stats() const { return stats_; }

 private:
  void decode(std::vector<int32_t>& out);
  void count(int drafted, int accepted);

  std::shared_ptr<Session> session_;
  GenerationOptions options_;
  int remaining_;
  int last_tokens_ = 0;    // from the latest pass
  int last_accepted_ = 0;  // of those, the drafts
  Finish finish_ = Finish::Running;
  GenerationStats stats_;
};

}  // namespace draftline
