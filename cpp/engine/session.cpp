#include "engine/session.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "speculate/lookup_proposer.h"

namespace draftline {
namespace {

int checked_context(Engine& engine, const SessionOptions& options) {
  if (options.context) engine.check_context(*options.context, options.source == DraftSource::Model);
  return options.context.value_or(engine.shape().context);
}

// The only place that turns a DraftSource into proposers. Their states are yet to be made.
std::vector<Session::Drafter> choose_drafters(const Engine& engine, const SessionOptions& options) {
  std::vector<Session::Drafter> drafters;
  const auto add = [&](std::shared_ptr<Proposer> proposer) {
    const int most = proposer->max_drafts(!options.draft_tokens);
    const int limit = options.draft_tokens.value_or(most);
    if (limit < 0 || limit > most) {
      fail(Fault::Argument, "draft_tokens must be from 0 to ", most, " with this drafter, not ",
           limit);
    }
    drafters.push_back({std::move(proposer), limit});
  };
  switch (options.source) {
    case DraftSource::None:
      if (options.draft_tokens.value_or(0) == 0) break;
      fail(Fault::Argument, "draft_tokens is set, but the session has no drafter");
    case DraftSource::Model:
      if (!engine.drafter()) fail(Fault::Argument, "the model has no drafter");
      add(engine.drafter());
      add(std::make_shared<LookupProposer>(/*hints_only=*/!options.lookup || options.draft_tokens));
      break;
    case DraftSource::Ngram:
      add(std::make_shared<LookupProposer>());
      break;
    case DraftSource::Function:
      add(std::make_shared<FunctionProposer>(options.function, engine.shape().vocabulary));
      add(std::make_shared<LookupProposer>(/*hints_only=*/true));
      break;
    case DraftSource::Forced:
      fail(Fault::Argument, "forced tokens are not a session's drafter");
  }
  return drafters;
}

// Minus infinity is a suppressed token's logit, but some token must be possible.
bool can_be_sampled(std::span<const float> logits) {
  int invalid = 0;  // counted with no early exit, so that the loop is vectorized
  for (const float x : logits) invalid += x < HUGE_VALF ? 0 : 1;
  return invalid == 0 && std::ranges::any_of(logits, [](float x) { return x > -HUGE_VALF; });
}

// Frees its snapshots while the engine is locked.
struct HeldSnapshots {
  ~HeldSnapshots() {
    const std::scoped_lock lock(mutex);
    snapshots.clear();
  }

  std::mutex& mutex;
  std::vector<Snapshot> snapshots;
};

}  // namespace

Session::Session(const std::shared_ptr<Engine>& engine, const SessionOptions& options)
    : Session(engine, options, checked_context(*engine, options), nullptr) {}

Session::Session(std::shared_ptr<Engine> engine, const SessionOptions& options, int context,
                 const PagePool* pool)
    : engine_(std::move(engine)),
      drafters_(choose_drafters(*engine_, options)),
      adaptive_(!drafters_.empty() && !options.draft_tokens),
      commit_(options.commit) {
  const bool in_graph = !drafters_.empty() && drafters_.front().proposer->in_graph();
  const std::scoped_lock lock(engine_->mutex());
  // It stays local until nothing can throw, so that it is never freed without the lock.
  auto sequence = std::make_unique<Sequence>(engine_->runner().new_sequence(context, in_graph));
  for (Drafter& drafter : drafters_) drafter.state = drafter.proposer->new_state(context);
  caches_.push_back(sequence.get());
  for (const Drafter& drafter : drafters_) {
    if (Sequence* cache = drafter.state->cache()) caches_.push_back(cache);
  }
  if (pool) {
    for (Sequence* cache : caches_)
      cache->join(cache == caches_[0] ? *pool : pool->without_tokens());
  }
  sequence_ = std::move(sequence);
}

// The proposers themselves go after the lock is released: see FunctionProposer.
Session::~Session() {
  const std::scoped_lock lock(engine_->mutex());
  sequence_.reset();
  for (Drafter& drafter : drafters_) drafter.state.reset();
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
  for (const Drafter& drafter : drafters_) drafter.state->rewind(length);
}

void Session::reset() {
  rewind(0);
  evict();
}

void Session::evict() {
  const std::scoped_lock lock(engine_->mutex());
  sequence_->evict();
  for (const Drafter& drafter : drafters_) drafter.state->reset();
}

int Session::adopt(std::span<const int32_t> prompt, std::span<const int32_t> turn_ends) {
  if (prompt.empty()) fail(Fault::Argument, "the prompt is empty");
  check(prompt, 0);
  // The last token is always run again: its logits were not kept.
  const int kept = common_prefix_length(prompt.first(prompt.size() - 1), tokens());
  rewind(kept);
  sequence_->append(prompt.subspan(kept));
  sync_drafters();
  turn_ends_.assign(turn_ends.begin(), turn_ends.end());
  plan_checkpoints();
  return sequence_->computed();
}

void Session::sync_drafters() {
  if (tokens().empty()) return;
  for (const Drafter& drafter : drafters_) drafter.state->sync(tokens());
}

void Session::plan_checkpoints() {
  for (const int position :
       likely_edits(tokens(), sequence_->computed(), turn_ends_, engine_->shape().max_rows)) {
    plan_checkpoint(position, CheckpointReason::Spare);
  }
}

void Session::plan_checkpoint(int position, CheckpointReason reason) {
  for (Sequence* cache : caches_) cache->plan_checkpoint(position, reason);
}

// The engine must be locked.
void Session::restore(const std::function<Snapshot(int)>& snapshot_of) {
  sync_drafters();
  for (int model = 0; model < std::ssize(caches_); ++model) {
    caches_[model]->restore(snapshot_of(model));
  }
}

void Session::resume(PrefixCache& cache, int most, bool every_checkpoint) {
  const std::scoped_lock lock(engine_->mutex());
  restore([&](int model) {
    // A draft model reads the prompt in step with the target, and always runs the last token again.
    if (model > 0) most = std::min(sequence_->computed(), sequence_->length() - 1);
    const auto prefix = std::span(caches_[model]->tokens()).first(most);
    return cache.find({model, scope_}, prefix, every_checkpoint);
  });
  plan_checkpoints();
}

void Session::publish(PrefixCache& cache, bool ending) {
  const std::scoped_lock lock(engine_->mutex());
  sync_drafters();
  for (int model = 0; model < std::ssize(caches_); ++model) {
    cache.insert({model, scope_}, caches_[model]->tokens(), caches_[model]->publish(ending));
  }
}

CacheSize Session::growth() const {
  CacheSize total;
  for (const Sequence* cache : caches_) total += cache->growth(sequence_->length(), max_drafts());
  return total;
}

void Session::copy_from(Session& other) {
  if (&other == this || other.engine_ != engine_ || other.caches_.size() != caches_.size() ||
      !other.sequence_->draft_cache() != !sequence_->draft_cache()) {
    fail(Fault::Argument, "a fork must be another session with the same model and drafter");
  }
  check(other.tokens(), 0);
  rewind(0);
  sequence_->append(other.tokens());
  const std::scoped_lock lock(engine_->mutex());
  other.sync_drafters();
  restore([&](int model) {
    // The original borrows its own pages too. If it went on writing in their unused rows, its later
    // text would reach the fork's saved files.
    Snapshot snapshot = other.caches_[model]->snapshot();
    other.caches_[model]->restore(snapshot);
    return snapshot;
  });
}

void Session::save_state(const ByteSink& sink) {
  HeldSnapshots held{engine_->mutex()};
  {
    const std::scoped_lock lock(engine_->mutex());
    sync_drafters();
    for (Sequence* cache : caches_) held.snapshots.push_back(cache->snapshot());
  }
  const auto fetch = [&](const Block& block) {
    const std::scoped_lock lock(engine_->mutex());
    const auto* host = static_cast<const std::byte*>(
        engine_->runner().backend().fetch(block->data(), block->bytes()));
    return std::vector(host, host + block->bytes());
  };
  for (const Snapshot& snapshot : held.snapshots) write_snapshot(snapshot, fetch, sink);
}

void Session::load_state(std::span<const std::byte> bytes) {
  const std::scoped_lock lock(engine_->mutex());
  restore([&](int model) {
    Snapshot snapshot = read_snapshot(bytes, [&](CacheSize size, auto content) {
      Block block = caches_[model]->pool().allocate(size);
      engine_->runner().backend().upload(block->data(), content.data(), content.size());
      return block;
    });
    if (!caches_[model]->can_restore(snapshot)) {
      fail(Fault::Format, "its cache does not have this model's shape");
    }
    return snapshot;
  });
}

void Session::set_scope(const std::string& scope) {
  if (scope != scope_) rewind(0);
  scope_ = scope;
}

bool Session::prefill(int spare) {
  if (sequence_->pending() <= spare) return false;
  const int rows =
      sequence_->chunk_rows(std::min(sequence_->pending() - spare, engine_->shape().max_rows));
  const std::scoped_lock lock(engine_->mutex());
  engine_->runner().prefill({{sequence_.get(), rows}});
  return true;
}

void Session::catch_up(int spare) {
  while (prefill(spare)) {
  }
}

void Session::run(std::span<const int32_t> ids, bool to_host, float* logits) {
  if (ids.empty() || ids.size() > kMaxLogitRows) {
    fail(Fault::Argument, "one pass gives logits for 1 to ", kMaxLogitRows, " rows");
  }
  const int rows = static_cast<int>(ids.size());
  append(ids);
  catch_up(rows);
  const std::scoped_lock lock(engine_->mutex());
  const std::span<const float> host = engine_->runner().evaluate({sequence_.get(), rows}, to_host);
  if (logits) std::ranges::copy(host, logits);
}

void Session::eval(std::span<const int32_t> ids, std::span<float> logits) {
  const size_t columns = vocabulary();
  if (logits.size() != ids.size() * columns) fail(Fault::Argument, "the output has the wrong size");
  const int first = sequence_->length();
  sequence_->plan_checkpoint(first, CheckpointReason::Spare);  // callers often rewind to here
  run(ids, true, logits.data());
  for (size_t row = 0; row < ids.size(); ++row) {
    if (can_be_sampled(logits.subspan(row * columns, columns))) continue;
    rewind(first);
    evict();
    fail(Fault::Numeric, "the logits at position ", first + row, " are not finite");
  }
}

Proposal Session::propose(int32_t anchor) {
  check({&anchor, 1}, tokens().size());
  if (drafters_.empty()) fail(Fault::Argument, "the session has no drafter");
  const auto& [proposer, limit, state] = drafters_.front();
  std::vector<int32_t> text = tokens();
  text.push_back(anchor);
  Request request{.sequence = sequence_.get()};
  DraftJob job{state.get(), text, &request, proposer->offer(*state, {text, limit}).drafts};
  if (job.count == 0) return {};
  catch_up();
  proposer->propose_on_host({&job, 1});
  std::vector<float> logits;
  const std::scoped_lock lock(engine_->mutex());
  proposer->observe({&job, 1}, RowKind::CatchUp, false);
  proposer->propose_on_device({&job, 1}, {.logits = &logits});
  return {std::move(request.drafts), std::move(logits), std::move(job.confidence)};
}

int Session::max_drafts() const {
  int most = 0;
  for (const Drafter& drafter : drafters_) most = std::max(most, drafter.limit);
  return most;
}

size_t Session::draft_cache_bytes() const {
  size_t bytes = sequence_->draft_bytes();
  for (const Drafter& drafter : drafters_) bytes += drafter.state->device_bytes();
  return bytes;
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
