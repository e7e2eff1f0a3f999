#include "speculate/draft_length.h"

#include <algorithm>
#include <cmath>

namespace draftline {
namespace {

constexpr double kFirstLoneLength = 7;

}  // namespace

// The mean lengths that may be tried. A long draft on a large batch can waste many steps' worth of
// time, so none is over about twice the longest whose cost is known, and a batch begins with none.
std::vector<double> DraftLength::means(int most) const {
  const double reach = std::max(2 * verifying_.reach() + 1, size_ == 1 ? kFirstLoneLength : 0);
  const double limit = std::min(most, kMaxLogitRows / size_ - 1);
  const double least = padded_ ? 1 : 1.0 / size_;
  std::vector<double> means;
  for (const double mean : kDraftLadder) {
    if (mean >= least && mean < limit && mean <= reach) means.push_back(mean);
  }
  if (limit >= 1 && limit <= reach) means.push_back(limit);
  return means;
}

// Every draft that could be made, in the order in which they are to get rows.
std::vector<DraftLength::Bid> DraftLength::bids(std::span<const Survival> requests,
                                                int longest) const {
  // In rows, roughly what it costs to draft for a request at all.
  const double fee = padded_ ? 0 : 2 * drafting_.of(1, 0) / verifying_.of(1);
  std::vector<Bid> bids;
  for (int request = 0; request < (padded_ ? size_ : std::ssize(requests)); ++request) {
    Survival own = request < std::ssize(requests) ? requests[request] : Survival{};
    if (padded_) own.resize(longest);
    // The first drafts share the fee, and so are worth having only together.
    double sum = 0, ceiling = 0;
    for (int j = 0; j < std::ssize(own); ++j) {
      sum += own[j];
      ceiling = std::max(ceiling, sum / (j + 1 + fee));
    }
    for (int j = 0; j < std::ssize(own); ++j) {
      bids.push_back({padded_ && j == 0 ? 2 : std::min(own[j], ceiling), own[j], request, j});
    }
  }
  std::ranges::stable_sort(bids, std::greater(), &Bid::rank);
  return bids;
}

Allotment DraftLength::choose(std::span<const Survival> requests) const {
  const int count = padded_ ? size_ : static_cast<int>(requests.size());
  const auto most = static_cast<int>(std::ranges::max(requests, {}, &Survival::size).size());
  const std::vector<Bid> order = bids(requests, most);
  const auto anchors = static_cast<double>(requests.size());

  Allotment best{std::vector<int>(count)};
  // Of many lengths one will seem to win by chance, so drafting must win clearly.
  double best_rate = (1 + verifying_.noise() / 2) * anchors / (count * verifying_.of(0));
  for (const double mean : means(most)) {
    const bool bounded = padded_ && size_ > 1;
    Allotment trial{std::vector<int>(count), mean};
    const int longest = bounded ? std::min(most, 2 * static_cast<int>(mean) + 1) : most;
    auto rows = std::lround(mean * count);
    double tokens = anchors;
    int drafting = 0;
    for (auto bid = order.begin(); rows > 0 && bid != order.end(); ++bid) {
      if (bid->position >= longest) continue;
      --rows;
      tokens += bid->gain;
      drafting += trial.drafts[bid->request]++ == 0 ? 1 : 0;
    }
    if (rows > 0) break;
    const double rate = tokens / (count * verifying_.of(mean) + drafting * drafting_.of(mean, 0));
    if (rate <= best_rate) continue;
    trial.longest = bounded ? longest : std::ranges::max(trial.drafts);
    best = std::move(trial);
    best_rate = rate;
  }
  return best;
}

void DraftLength::record(const Allotment& allotment, CycleSeconds seconds) {
  const auto count = std::ssize(allotment.drafts);
  verifying_.record(allotment.mean, seconds.verifying / static_cast<double>(count));
  if (const auto drafting = count - std::ranges::count(allotment.drafts, 0); drafting > 0) {
    drafting_.record(allotment.mean, seconds.drafting / static_cast<double>(drafting));
  }
}

void DraftLength::record_short(const Allotment& allotment, int drafted, CycleSeconds seconds) {
  verifying_.record(drafted, seconds.verifying);
  drafting_.record(allotment.mean, seconds.drafting);
}

}  // namespace draftline
