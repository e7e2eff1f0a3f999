// Constrained decoding. A constraint, such as a grammar, gives each row a token mask, which applies
// before the filters and the noise. A mask depends only on the tokens before its row, and an
// illegal draft can never equal a masked draw, so drafted decoding still equals plain decoding.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace draftline {

// One reply's place in a grammar. It may be Python code, so it is neither called nor destroyed
// while the engine is locked.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // Advances over the reply's next tokens, of which the first call has none. Returns the tokens
  // that must follow them, if the grammar leaves no choice.
  virtual std::vector<int32_t> commit(std::span<const int32_t> tokens) = 0;
  // Writes [drafts + 1][mask_words(vocabulary)] masks: row i has a bit for each token that may
  // follow the first i drafts. Rows after an illegal draft may hold anything. It then rolls the
  // drafts back, so only commit() changes its state.
  virtual void fill_masks(std::span<const int32_t> drafts, std::span<uint32_t> masks) = 0;
};

// Takes a Constraint through a reply's steps, and holds the latest step's masks.
//
// A constraint that throws is in an unknown state, so it is dropped, and every later mask is empty.
// That ends its own request, and the others in the batch go on.
class ConstrainedReply {
 public:
  ConstrainedReply(std::shared_ptr<Constraint> constraint, int vocabulary);

  // Notes tokens that the reply has gained. The constraint hears of them in catch_up().
  void append(std::span<const int32_t> tokens);
  void catch_up();
  std::span<const int32_t> forced() const { return forced_; }  // as of catch_up()

  // Makes room for a step's masks. fill_masks() writes them, from the first rows - 1 drafts.
  std::span<const uint32_t> reserve_masks(int rows);
  void fill_masks(std::span<const int32_t> drafts);
  std::span<const uint32_t> mask(size_t row) const;

 private:
  std::shared_ptr<Constraint> constraint_;  // null once it has thrown
  int vocabulary_;
  size_t words_;  // in one mask
  bool behind_ = true;
  std::vector<int32_t> uncommitted_;
  std::vector<int32_t> forced_;
  std::vector<uint32_t> masks_;
};

}  // namespace draftline
