// The draft policy against the best fixed choice, on a simulated clock.
#include "speculate/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kReplyTokens = 200;

// Times are in plain steps of one request.
struct Machine {
  const char* name;
  bool padded;
  double per_row;
  double drafting;     // if any request drafts
  double per_request;  // that drafts
  double per_draft = 0;
};

constexpr Machine kGpu{"GPU", true, 0.01, 0.27, 0.02};
constexpr Machine kCpu{"CPU", false, 0.15, 0.15, 0.25};
constexpr Machine kSmallModel{"draft model", false, 0.15, 0, 0, 0.2};

struct Load {
  Machine machine;
  std::vector<double> acceptance;  // of each request's drafts
  int steps = 2000;
  // If set, a draft is equally likely to be easy, with 0.97 times the acceptance, or hard, with
  // 0.3 times. The drafter claims a confidence of 0.97 or this.
  float hard_confidence = 0;
  // If set, every other 100 tokens have long n-gram matches, with this acceptance.
  double match = 0;
  // If set, the policy is told times that drift by a third and scatter, as on a shared host.
  unsigned noise_seed = 0;
  // Unless negative, only this many requests have those matches, and they always have, with 63
  // drafts.
  int copying = -1;
};

struct Result {
  double speed;                // over plain decoding
  std::vector<double> drafts;  // each request's, in a mean step
};

class Simulation {
 public:
  Simulation(const Load& load, DraftPolicy& policy) : load_(load), policy_(policy) {}

  // With `fixed`, that many drafts are verified, or with `lookup` too, every match is.
  Result run(int fixed = 0, bool lookup = false) {
    Result result{0, std::vector<double>(count_)};
    std::vector<PositionRates> rates(count_);
    std::vector<int> made(count_);
    double clock = 0, total = 0;
    for (int step = 0; step < load_.steps; ++step) {
      const bool matched = load_.match > 0 && static_cast<int>(total) / 100 % 2 == 0;
      std::vector<DraftCandidate> requests(count_);
      for (int i = 0; i < count_; ++i) {
        requests[i] = {&rates[i], {DraftOffer{kAdaptiveDrafts, load_.hard_confidence > 0}}};
        if (load_.copying >= 0 ? i < load_.copying : matched) {
          requests[i].offers[kLookup] = {match_drafts_, false, kLongestMatch, zeros_};
        }
      }
      DraftPlan plan = fixed ? DraftPlan{0, std::vector(count_, fixed)} : policy_.plan(requests);
      if (lookup && matched) plan = {1, {kAdaptiveDrafts}};
      if (!fixed) check_shape(plan);

      StepSeconds seconds = draft_and_verify(plan, requests);
      clock += seconds.drafting + seconds.verifying;
      const double error = noise();
      if (!fixed)
        policy_.record(plan, requests, {seconds.drafting * error, seconds.verifying * error});
      for (int i = 0; i < count_; ++i) {
        total += static_cast<double>(tokens_[i].size());
        result.drafts[i] += static_cast<double>(requests[i].drafted) / load_.steps;
        made[i] += static_cast<int>(tokens_[i].size());
        if (made[i] >= kReplyTokens) made[i] = 0, rates[i] = {};
      }
    }
    result.speed = total / clock / count_ * (1 + load_.machine.per_row * (count_ - 1));
    return result;
  }

 private:
  static double uniform(std::mt19937& random) {
    return (static_cast<double>(random()) + 0.5) * 0x1p-32;
  }

  double noise() {
    if (load_.noise_seed == 0) return 1;
    drift_ = 0.99 * drift_ + 0.1 * (uniform(weather_) - 0.5);
    return std::exp(drift_) * (1 - 0.1 * std::log(uniform(weather_)));
  }

  void check_shape(const DraftPlan& plan) const {
    const int rows = std::reduce(plan.drafts.begin(), plan.drafts.end());
    expect(rows + std::ssize(plan.drafts) <= kMaxLogitRows, "it gave out ", rows, " rows");
    if (!load_.machine.padded || rows == 0) return;
    const auto [least, most] = std::ranges::minmax(plan.drafts);
    expect(rows == plan.mean * batch_bucket(count_) && least >= 1 && most <= plan.longest,
           "a padded step's graph does not follow from its mean of ", plan.mean);
  }

  // Makes up to `most` drafts, and returns how many of the leading ones are right.
  int draft(const DraftPlan& plan, int most, double acceptance) {
    const double pass = load_.machine.per_draft;
    int right = 0;
    confidence_.clear();
    while (std::ssize(confidence_) < most) {
      const bool hard = random_() % 2 == 0;
      const double ease = load_.hard_confidence == 0 ? 1 : hard ? 0.3 : 0.97;
      if (right == std::ssize(confidence_) && uniform(random_) < acceptance * ease) ++right;
      confidence_.push_back(hard ? load_.hard_confidence : 0.97F);
      if (plan.truncates && pass > 0 && !policy_.worth_another(plan, confidence_, pass)) break;
    }
    return right;
  }

  StepSeconds draft_and_verify(const DraftPlan& plan, std::span<DraftCandidate> requests) {
    const Machine& machine = load_.machine;
    StepSeconds seconds{0, 1 - machine.per_row};
    for (int i = 0; i < count_; ++i) {
      DraftCandidate& request = requests[i];
      int match_holds = 0;
      while (match_holds < match_drafts_ && uniform(random_) < load_.match) ++match_holds;
      int right = std::min(match_holds, request.offers[kLookup].drafts);
      request.drafted = plan.drafts[i];
      const bool looks_up = plan.proposer_of(i) == kLookup;
      if (plan.proposer == 0 && request.drafted > 0 && (!looks_up || machine.padded)) {
        const int drafter_right = draft(plan, request.drafted, load_.acceptance[i]);
        right = looks_up ? right : drafter_right;
        seconds.drafting +=
            machine.per_request + machine.per_draft * static_cast<double>(confidence_.size());
      }
      if (plan.truncates) {
        request.drafted = policy_.truncate(plan, confidence_);
        request.confidence = std::span(confidence_).first(request.drafted);
      }
      // The match drafts zeros.
      tokens_[i].assign(std::min(right, request.drafted) + 1, 0);
      if (match_holds < std::ssize(tokens_[i])) tokens_[i][match_holds] = 1;
      request.tokens = tokens_[i];
      seconds.verifying += machine.per_row * (1 + request.drafted);
      // The rest were padding.
      request.drafted = std::min(request.drafted, request.offers[plan.proposer_of(i)].drafts);
    }
    if (seconds.drafting > 0) seconds.drafting += machine.drafting;
    return seconds;
  }

  const Load& load_;
  DraftPolicy& policy_;
  int count_ = static_cast<int>(load_.acceptance.size());
  std::mt19937 random_{static_cast<unsigned>(count_)}, weather_{load_.noise_seed};
  double drift_ = 0;
  int match_drafts_ = load_.copying > 0 ? kMaxDrafts : kAdaptiveDrafts;
  std::vector<int32_t> zeros_ = std::vector<int32_t>(match_drafts_);
  std::vector<float> confidence_;
  std::vector<std::vector<int32_t>> tokens_ = std::vector<std::vector<int32_t>>(count_);
};

Result expect_share(const Load& load, double share, DraftPolicy& policy) {
  const int count = static_cast<int>(load.acceptance.size());
  double best = 1;
  for (int fixed = 1; fixed <= kAdaptiveDrafts && (fixed + 1) * count <= kMaxLogitRows; ++fixed) {
    best = std::max(best, Simulation(load, policy).run(fixed).speed);
    if (load.match > 0) best = std::max(best, Simulation(load, policy).run(fixed, true).speed);
  }
  Result result = Simulation(load, policy).run();
  const std::string text = concat(
      load.machine.name, ", ", count, " at acceptance ", load.acceptance.front(), " to ",
      load.acceptance.back(), ", confidence ", load.hard_confidence, ", match ", load.match, ": ",
      result.speed, " times plain, ", result.speed / best, " of the best fixed choice");
  expect(result.speed >= share * best, text);
  passed(text);
  return result;
}

Result expect_share(const Load& load, double share) {
  DraftPolicy policy(load.machine.padded);
  return expect_share(load, share, policy);
}

// An always-wrong drafter costs little, and is taken up again when it turns out right.
void check_pause(const Machine& machine, float hard_confidence) {
  DraftPolicy policy(machine.padded);
  expect_share({machine, {0}, 512, hard_confidence}, 0.96, policy);
  expect_share({machine, {hard_confidence > 0 ? 1 : 0.9}, 4000, hard_confidence}, 0.95, policy);
}

void check_copying(const Machine& machine) {
  const auto run = [&](std::vector<double> acceptance, int copying, double match, int steps) {
    DraftPolicy policy(machine.padded);
    const Load load{.machine = machine,
                    .acceptance = std::move(acceptance),
                    .steps = steps,
                    .match = match,
                    .copying = copying};
    return Simulation(load, policy).run();
  };
  // About a thousand tokens, beside a drafter that is still to be judged.
  const double alone = run({0.7}, 1, 0.998, 25).drafts.front();
  expect(alone > 35, machine.name, ": a long copy had ", alone, " drafts a step");
  const double batch = run(std::vector(4, 0.8), 2, 0.998, 400).drafts.front();
  expect(batch > 16, machine.name, ": a long copy in a batch had ", batch, " drafts a step");

  // One request can only copy, and the other only has its drafter.
  const Result mixed = run({0, 0.95}, 1, 0.9, 1000), drafter = run({0, 0.95}, 0, 0.9, 1000);
  const std::string text = concat(
      machine.name, ": ", mixed.drafts.front(), " drafts from lookup beside ", mixed.drafts.back(),
      " from the drafter: ", mixed.speed, " times plain, against ", drafter.speed);
  // On the CPU each row has its price, so sharing them out gains little in all.
  const double gain = machine.padded ? 1.3 : 0.97;
  expect(std::ranges::min(mixed.drafts) > 4 && mixed.speed > gain * drafter.speed, text);
  passed(text);
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  for (const Machine& machine : {kGpu, kCpu}) {
    for (const double acceptance : {0.3, 0.5, 0.8, 1.0})
      expect_share({machine, {acceptance}, 5000}, 0.95);
    check_pause(machine, 0);
    check_copying(machine);
    for (const int count : {2, 8, 32, 64}) {
      for (const double acceptance : {0.0, 0.4, 0.7}) {
        expect_share({machine, std::vector(count, acceptance), std::max(400, 4000 / count)}, 0.94);
      }
    }
    // Long matches hold; they mislead; the drafter is better still.
    for (const auto& [drafter, match] : {std::pair{0.75, 0.97}, {0.75, 0.3}, {0.98, 0.8}}) {
      expect_share({.machine = machine, .acceptance = {drafter}, .match = match}, 0.95);
    }
  }

  // Confidence beats every fixed length, even if the drafter is overconfident.
  for (const Machine& machine : {kCpu, kSmallModel}) {
    for (const float claimed : {0.3F, 0.85F}) expect_share({machine, {1}, 4000, claimed}, 1.03);
    for (const double acceptance : {0.4, 0.6, 0.8})
      expect_share({machine, {acceptance}, 4000, 0.3F}, 0.95);
    check_pause(machine, 0.3F);
  }

  // Where drafting loses a little, times from a slow spell must not make it seem to win.
  constexpr unsigned kSpells = 16;
  double speed = 0;
  for (unsigned seed = 1; seed <= kSpells; ++seed) {
    DraftPolicy policy;
    const Load load{kCpu, std::vector(8, 0.7), 400, 0, 0, seed};
    speed += Simulation(load, policy).run().speed / kSpells;
  }
  expect(speed >= 0.965, "on a noisy host: ", speed, " times plain");

  // No one length suits these batches.
  const Result cpu = expect_share({kCpu, {0, 0.9}}, 1.3);
  expect(cpu.drafts.front() < 0.5 && cpu.drafts.back() > 3, "a hopeless request had ",
         cpu.drafts.front(), " drafts a step, and a good one ", cpu.drafts.back());
  expect_share({kCpu, {0, 0.9, 0.9, 0.9}}, 1.1);
  std::vector<double> mixed(32, 0.9);
  std::fill_n(mixed.begin(), 16, 0.4);
  expect_share({kGpu, mixed, 400}, 1.15);
}

}  // namespace draftline::smoke
