#include "engine/stepper.h"

#include <algorithm>
#include <utility>

#include "core/stopwatch.h"

namespace draftline {
namespace {

constexpr int kSharedChunk = 256;  // rows of prefill that may hold up replies in progress
constexpr int kPrefillUnit = 64;   // padded prefills are multiples of this
constexpr int kFillerContext = std::max(kPrefillUnit, kMaxDrafts + 1) + 1;

int drafts_of(const Request& request) {
  return std::max(request.block_drafts, static_cast<int>(request.drafts.size()));
}

}  // namespace

Stepper::Stepper(std::shared_ptr<Engine> engine, BatchDraftLength& draft_length, bool padded)
    : engine_(std::move(engine)), draft_length_(draft_length), padded_(padded) {}

Stepper::~Stepper() {
  if (!filler_) return;
  const std::scoped_lock lock(engine_->mutex());
  filler_.reset();
}

void Stepper::step(std::span<Generation* const> generations) {
  prefill(generations);
  std::vector<Generation*> batch;
  for (Generation* generation : generations) {
    if (generation->backlog() > 0) continue;
    if (generation->remaining_ > 0) {
      batch.push_back(generation);
    } else {
      generation->finish_ = Finish::Length;
    }
  }
  if (!batch.empty()) decode(batch);
}

void Stepper::prefill(std::span<Generation* const> generations) {
  const auto decoding = [](const Generation* each) { return each->backlog() == 0; };
  const int chunk = std::ranges::any_of(generations, decoding) ? kSharedChunk : kMaxRows;
  std::vector<Generation*> served;
  std::vector<Run> runs;
  int rows = 0;
  for (Generation* generation : generations) {
    const int own = std::min(generation->backlog(), chunk - rows);
    if (own == 0) continue;
    served.push_back(generation);
    runs.push_back({&generation->session().sequence(), own});
    rows += own;
  }
  if (runs.empty()) return;

  const Stopwatch clock;
  const std::scoped_lock lock(engine_->mutex());
  if (const int spare = round_up(rows, kPrefillUnit) - rows; padded_ && spare > 0) {
    runs.push_back({&filler(spare, *runs.front().sequence), spare});
  }
  engine_->prefill(runs);
  const double seconds = clock.seconds();
  for (Generation* generation : served) generation->stats_.prefill_seconds += seconds;
}

void Stepper::decode(std::span<Generation* const> batch) {
  const Stopwatch clock;
  const int count = static_cast<int>(batch.size());
  const int size = padded_ ? size_class(count) : count;
  const SessionOptions& options = batch.front()->session().options();
  // Looking at the drafts before verifying them would cut a recorded cycle in two.
  const bool cuts = size == 1 && !options.draft_tokens && options.source == DraftSource::Model &&
                    !engine_->records_passes();
  DraftCut& cut = draft_length_.cut();
  int chosen = most_drafts(batch, size);
  if (cuts) {
    if (!cut.worth_drafting()) chosen = 0;
  } else if (!options.draft_tokens) {
    chosen = draft_length_.choose(size, chosen);
  }

  std::vector<Request> requests;
  std::vector<int> drafted;
  for (const Generation* generation : batch) {
    requests.push_back(generation->request(std::min(chosen, generation->most_drafts())));
    drafted.push_back(drafts_of(requests.back()));
  }
  const int longest = std::ranges::max(drafted);
  double drafting_seconds = clock.seconds();

  const std::scoped_lock lock(engine_->mutex());
  if (cuts && longest > 0) {
    const Stopwatch drafting;
    drafted.front() = draft_and_cut(requests.front(), cut);
    drafting_seconds += drafting.seconds();
  }
  const Stopwatch verifying;  // the wait for another thread's pass is no cost of drafting
  if (padded_) pad(requests, size, longest);
  std::vector<Verdict> verdicts = engine_->cycle(requests);
  std::vector<int> accepted(count);
  for (int i = 0; i < count; ++i) {
    accepted[i] = std::min(static_cast<int>(verdicts[i].tokens.size()) - 1, drafted[i]);
    batch[i]->settle(std::move(verdicts[i]), drafted[i]);
  }
  if (!cuts) {
    draft_length_.record(size, longest, accepted, drafting_seconds + verifying.seconds());
  } else if (longest > 0) {
    cut.record(accepted.front(), drafting_seconds, verifying.seconds());
  } else {
    cut.record_plain(verifying.seconds());
  }

  const double seconds = clock.seconds();
  for (Generation* generation : batch) generation->stats_.decode_seconds += seconds;
}

// Runs the drafter now, and leaves in the request the drafts that are worth verifying.
int Stepper::draft_and_cut(Request& request, DraftCut& cut) {
  const Proposal proposal = engine_->draft(request);
  const int kept = cut.choose(proposal.confidence);
  request.drafts.assign(proposal.tokens.begin(), proposal.tokens.begin() + kept);
  request.block_drafts = 0;
  return kept;
}

// The longest draft that some generation can use, and that leaves rows for `size` of them.
int Stepper::most_drafts(std::span<Generation* const> batch, int size) const {
  const bool blocks = batch.front()->session().options().source == DraftSource::Model;
  if (blocks && size * engine_->drafter()->block_size() > kMaxRows) return 0;
  int most = 0;
  for (const Generation* generation : batch) most = std::max(most, generation->most_drafts());
  return std::min(most, kMaxLogitRows / size - 1);
}

// Makes `size` requests of `drafts` drafts each, except where a context is about to end.
void Stepper::pad(std::vector<Request>& requests, int size, int drafts) {
  Sequence& first = *requests.front().sequence;
  const bool blocks = first.draft_cache() != nullptr;
  // The fillers share one sequence, and write the same values to it.
  if (std::ssize(requests) < size) requests.resize(size, {.sequence = &filler(1, first)});
  for (Request& request : requests) {
    const int own = std::min(drafts, request.sequence->context() - request.sequence->length() - 1);
    if (blocks) {
      request.block_drafts = own;
    } else {
      request.drafts.resize(own);
    }
  }
}

// A sequence of `length` tokens that lack state, with the same caches as `like`.
Sequence& Stepper::filler(int length, Sequence& like) {
  if (!filler_)
    filler_.emplace(engine_->new_sequence(kFillerContext, like.draft_cache() != nullptr));
  filler_->rewind(0);
  filler_->append(std::vector<int32_t>(length));
  return *filler_;
}

}  // namespace draftline
