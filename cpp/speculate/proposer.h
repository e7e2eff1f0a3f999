// The one interface between the decode loop and every source of draft tokens.
//
// In each step the loop asks for an offer(), lets the DraftPolicy choose a proposer and a length,
// and calls propose_on_host(), observe() and propose_on_device(). A proposer overrides the phases
// that it needs. Drafts only ever affect speed, never the output.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runner/request.h"
#include "speculate/acceptance.h"
#include "speculate/ngram.h"

namespace draftline {

// Forced is only ever reported: it is a lookup that began with the tokens that a grammar forced.
enum class DraftSource { None, Model, Ngram, Function, Forced };

// The most drafts that an adaptive length takes from a proposer without a block size of its own.
inline constexpr int kAdaptiveDrafts = 15;

// What a proposer keeps for one session. The engine is locked for its construction, its
// destruction and reset().
class ProposerState {
 public:
  virtual ~ProposerState() = default;
  // The session keeps only its first `length` tokens. This must not touch the device.
  virtual void rewind(int /*length*/) {}
  virtual void reset() {}
  // A draft model's own cache, which is shared, forked and saved like the target's. After sync()
  // its tokens stand for those of `text`, one for one.
  virtual Sequence* cache() { return nullptr; }
  virtual void sync(std::span<const int32_t> /*text*/) {}
  // Whether it lacks so much of a text of `length` tokens that observing it needs a prefill step.
  virtual bool needs_prefill(int /*length*/) const { return false; }
  virtual size_t device_bytes() const { return 0; }
};

// What a proposer is told of a request when it is asked for an offer.
struct DraftQuery {
  std::span<const int32_t> text;    // the verified tokens, ending with the anchor
  int limit = 0;                    // the most drafts wanted
  int batch_size = 1;               // of the step
  std::span<const int32_t> forced;  // the tokens that a grammar makes certain to come next
  Corpus* prediction = nullptr;
  Corpus* past_replies = nullptr;
};

// One session's part in a call to a proposer.
struct DraftJob {
  ProposerState* state;
  std::span<const int32_t> text;  // the verified tokens, ending with the anchor
  Request* request = nullptr;     // receives drafts or graph_drafts; null for a prompt
  int count = 0;                  // the most drafts wanted; at least 1 when proposing
  std::vector<float> confidence;  // receives each draft's chance if those before it are accepted
};

struct ProposeOptions {
  bool padded = false;  // whether passes are to be padded to a few shapes, as CUDA graphs need
  // If set, the drafts and their confidences are wanted on the host. A proposer that takes a pass
  // for each draft asks it whether to go on, giving the confidences so far and a pass's seconds.
  std::function<bool(std::span<const float>, double)> worth_another;
  // If set, the drafts are wanted on the host, and a block drafter also gives its logits here.
  std::vector<float>* logits = nullptr;
};

class Proposer {
 public:
  virtual ~Proposer() = default;

  virtual DraftSource source() const = 0;  // for statistics
  // The most drafts in a step with a fixed length, and with an adaptive one.
  virtual int max_drafts(bool adaptive) const { return adaptive ? kAdaptiveDrafts : kMaxDrafts; }
  // Whether it is the target runner's GraphDrafter, so that sequences need a draft cache.
  virtual bool in_graph() const { return false; }
  // The most device memory that it takes for a session of `length` tokens.
  virtual size_t state_bytes(int /*length*/) const { return 0; }

  virtual std::unique_ptr<ProposerState> new_state(int /*context*/) {
    return std::make_unique<ProposerState>();
  }

  // What it could draft. The engine is not locked.
  virtual DraftOffer offer(ProposerState& /*state*/, const DraftQuery& query) {
    return {.drafts = query.limit};
  }

  // The host phase. The engine is not locked, so it may run the user's code.
  virtual void propose_on_host(std::span<DraftJob> /*jobs*/) {}
  // Reads the verified tokens that the states lack: one chunk of a Prompt, or all as a CatchUp. The
  // engine is locked. Hidden states come through GraphDrafter::stage_observe.
  virtual void observe(std::span<const DraftJob> /*jobs*/, RowKind /*kind*/, bool /*padded*/) {}
  // The device phase. The engine is locked. It either makes the drafts, or sets graph_drafts to
  // have them made inside the verifying graph.
  virtual void propose_on_device(std::span<DraftJob> /*jobs*/, const ProposeOptions& /*options*/) {}
};

}  // namespace draftline
