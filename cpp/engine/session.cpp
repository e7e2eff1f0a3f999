#include "engine/session.h"

#include <algorithm>
#include <array>
#include <utility>

namespace draftline {
namespace {

int resolve_context(const Engine& engine, std::optional<int> context) {
  const int limit = engine.shape().context;
  if (context && (*context < 1 || *context > limit)) {
    fail(Fault::Argument, "context must be from 1 to this model's ", limit, ", not ", *context);
  }
  return context.value_or(limit);
}

int resolve_max_drafts(const Engine& engine, const SessionOptions& options) {
  const bool own = options.source == DraftSource::Model;
  const bool block = own && engine.drafter();
  if (own && !block && !engine.model_drafter()) fail(Fault::Argument, "the model has no drafter");
  const int limit = block ? engine.drafter()->max_drafts() : kMaxDrafts;
  if (options.source == DraftSource::None) {
    if (options.draft_tokens.value_or(0) != 0) {
      fail(Fault::Argument, "draft_tokens is set, but the session has no drafter");
    }
    return 0;
  }
  if (!options.draft_tokens) return block ? limit : kLookupDrafts;
  if (*options.draft_tokens < 0 || *options.draft_tokens > limit) {
    fail(Fault::Argument, "draft_tokens must be from 0 to ", limit, " with this drafter, not ",
         *options.draft_tokens);
  }
  return *options.draft_tokens;
}

}  // namespace

void check_ids(std::span<const int32_t> ids, int vocabulary, const char* origin) {
  for (const int32_t id : ids) {
    if (id < 0 || id >= vocabulary) {
      fail(Fault::Argument, origin, " ", id, " is outside the vocabulary of ", vocabulary);
    }
  }
}

int shared_length(std::span<const int32_t> a, std::span<const int32_t> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

Session::Session(std::shared_ptr<Engine> engine, SessionOptions options)
    : engine_(std::move(engine)),
      options_(std::move(options)),
      own_drafts_(resolve_max_drafts(*engine_, options_)) {
  const int context = resolve_context(*engine_, options_.context);
  const std::scoped_lock lock(engine_->mutex());
  const bool own = options_.source == DraftSource::Model;
  auto sequence =
      std::make_unique<Sequence>(engine_->new_sequence(context, own && engine_->drafter()));
  if (own && !engine_->drafter()) follower_ = engine_->model_drafter()->new_follower(context);
  sequence_ = std::move(sequence);
}

Session::~Session() {
  const std::scoped_lock lock(engine_->mutex());
  sequence_.reset();
  follower_.reset();
}

void Session::check(std::span<const int32_t> ids, size_t kept) const {
  check_ids(ids, vocabulary(), "token id");
  if (std::cmp_greater(kept + ids.size(), context())) {
    fail(Fault::Context, kept + ids.size(), " tokens do not fit the context of ", context());
  }
}

void Session::append(std::span<const int32_t> ids) {
  check(ids, tokens().size());
  sequence_->append(ids);
}

void Session::rewind(int length) {
  if (length < 0 || length > sequence_->length()) {
    fail(Fault::Argument, "cannot rewind to ", length, " tokens: the session holds ",
         sequence_->length());
  }
  sequence_->rewind(length);
  ngrams_.rewind(length);
  if (follower_) follower_->agreed = std::min(follower_->agreed, length);
}

void Session::reset() {
  const std::scoped_lock lock(engine_->mutex());
  sequence_->reset();
  ngrams_ = {};
  if (follower_) follower_->sequence.reset();
}

void Session::evict() {
  const std::vector<int32_t> kept = tokens();
  reset();
  sequence_->append(kept);
}

int Session::fork_with(std::span<const int32_t> prompt) const {
  const int shared = shared_length(prompt, tokens());
  return shared + kPromptTail < prompt_length_ ? shared : 0;
}

int Session::adopt(std::span<const int32_t> prompt, int fork) {
  if (prompt.empty()) fail(Fault::Argument, "the prompt is empty");
  check(prompt, 0);
  // The last token is always run again: its logits were not kept.
  const int shared = shared_length(prompt.first(prompt.size() - 1), tokens());
  fork = std::max({fork, fork_with(prompt), std::min(sequence_->fork(), shared)});
  sequence_->set_fork(fork);
  if (follower_) follower_->sequence.set_fork(fork);
  prompt_length_ = static_cast<int>(prompt.size());
  rewind(shared);
  sequence_->append(prompt.subspan(shared));
  return sequence_->computed();
}

bool Session::prefill(int spare) {
  const int rows = std::min(sequence_->length() - spare - sequence_->computed(), kMaxRows);
  if (rows <= 0) return false;
  const std::scoped_lock lock(engine_->mutex());
  engine_->prefill(*sequence_, rows);
  return true;
}

void Session::catch_up(int spare) {
  while (prefill(spare)) {
  }
}

void Session::eval(std::span<const int32_t> ids,
                   const std::function<void(std::span<const float>)>& read) {
  if (ids.empty() || ids.size() > kMaxLogitRows) {
    fail(Fault::Argument, "one pass gives logits for 1 to ", kMaxLogitRows, " rows");
  }
  const int rows = static_cast<int>(ids.size());
  append(ids);
  catch_up(rows);
  const std::scoped_lock lock(engine_->mutex());
  const std::span<const float> logits = engine_->evaluate(*sequence_, rows, read != nullptr);
  if (read) read(logits);
}

Proposal Session::propose(int32_t anchor) {
  check({&anchor, 1}, tokens().size());
  if (options_.source == DraftSource::None) fail(Fault::Argument, "the session has no drafter");
  if (drafts_blocks()) {
    catch_up();
    const std::scoped_lock lock(engine_->mutex());
    return engine_->propose(*sequence_, anchor, own_drafts_);
  }
  std::vector<int32_t> text = tokens();
  text.push_back(anchor);
  if (!follower_) return {look_up(text, own_drafts_)};
  const std::array jobs{ModelDrafter::Job{follower_.get(), text, own_drafts_}};
  const std::scoped_lock lock(engine_->mutex());
  return engine_->model_drafter()->draft(jobs, false).front();
}

std::vector<int32_t> Session::look_up(const std::vector<int32_t>& text, int count) {
  if (count == 0) return {};
  if (options_.source == DraftSource::Ngram) return ngrams_.find(text, count).drafts;
  std::vector<int32_t> drafts = options_.function(text);
  drafts.resize(std::min<size_t>(drafts.size(), count));
  check_ids(drafts, vocabulary(), "the drafter's token id");
  return drafts;
}

std::vector<uint16_t> Session::target_state() {
  catch_up();
  const std::scoped_lock lock(engine_->mutex());
  return sequence_->target_state();
}

std::vector<uint16_t> Session::draft_state() {
  catch_up();
  const std::scoped_lock lock(engine_->mutex());
  return sequence_->draft_state();
}

}  // namespace draftline
