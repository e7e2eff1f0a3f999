// Adaptive draft lengths, alone and in batches, on a simulated clock.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>

#include "smoke.h"
#include "speculate/draft_policy.h"

namespace draftline::smoke {
namespace {

constexpr int kBlock = 16;
constexpr int kReplyTokens = 200;

// Times are in plain cycles of one request.
struct Device {
  const char* name;
  bool padded;
  double per_row;
  double drafting;  // the drafter's pass, over the target's with as many rows
  double per_block;

  CycleSeconds seconds(std::span<const int> drafts) const {
    const auto blocks = static_cast<double>(std::ssize(drafts) - std::ranges::count(drafts, 0));
    const auto rows = std::reduce(drafts.begin(), drafts.end(), std::ssize(drafts));
    return {blocks > 0 ? drafting + per_block * blocks : 0,
            1 + per_row * static_cast<double>(rows - 1)};
  }
};

constexpr Device kGpu{"GPU", true, 0.01, 0.27, 0.02};
constexpr Device kCpu{"CPU", false, 0.15, 0.15, 0.25};

// A shared host: its speed wanders by a third, and single steps scatter around that.
class Weather {
 public:
  explicit Weather(unsigned seed) : random_(seed) {}

  CycleSeconds operator()(CycleSeconds seconds) {
    drift_ = 0.99 * drift_ + 0.1 * (uniform() - 0.5);
    const double factor = std::exp(drift_) * (1 - 0.1 * std::log(uniform()));
    return {seconds.drafting * factor, seconds.verifying * factor};
  }

 private:
  double uniform() { return (static_cast<double>(random_()) + 0.5) * 0x1p-32; }

  std::mt19937 random_;
  double drift_ = 0;
};

struct Load {
  Device device;
  std::vector<double> acceptance;  // of each request's drafts
  int steps = 2000;
  bool rated = false;              // whether the drafter says what each draft's chance is
  std::optional<Weather> weather;  // misleads the policy, but is left out of the result
};

struct Result {
  double speed;                // over plain decoding
  std::vector<double> drafts;  // each request's, in a mean step
};

Result simulate(const Load& load, DraftPolicy& policy, std::optional<int> fixed = {}) {
  auto [device, acceptance, steps, rated, weather] = load;
  const int count = static_cast<int>(acceptance.size());
  std::mt19937 random(count);
  std::vector<Acceptance> own(count);
  std::vector<int> made(count);
  Result result{0, std::vector<double>(count)};
  double clock = 0, tokens = 0;
  for (int step = 0; step < steps; ++step) {
    std::vector<Survival> prospects(count);
    for (int i = 0; i < count; ++i) prospects[i] = policy.survival(own[i], kBlock - 1);
    DraftLength& length = policy.length(count, device.padded);
    const Allotment rows = fixed ? Allotment{std::vector(count, *fixed)} : length.choose(prospects);
    const int total = std::reduce(rows.drafts.begin(), rows.drafts.end());
    expect(total + std::ssize(rows.drafts) <= kMaxLogitRows, "it gave out ", total, " rows");
    if (device.padded && !fixed && total > 0) {
      const auto [least, most] = std::ranges::minmax(rows.drafts);
      expect(total == rows.mean * size_class(count) && least >= 1 && most <= rows.longest,
             "a padded step's shape does not follow from its mean of ", rows.mean);
    }

    std::vector<Outcome> outcomes;
    std::vector<std::vector<float>> confidence(count);
    for (int i = 0; i < count; ++i) {
      int accepted = 0;
      while (accepted < rows.drafts[i] && random() * 0x1p-32 < acceptance[i]) ++accepted;
      if (rated) confidence[i].assign(rows.drafts[i], static_cast<float>(acceptance[i]));
      outcomes.push_back({&own[i], rows.drafts[i], accepted, confidence[i]});
      tokens += accepted + 1;
      made[i] += accepted + 1;
      result.drafts[i] += static_cast<double>(rows.drafts[i]) / steps;
    }
    const CycleSeconds seconds = device.seconds(rows.drafts);
    length.record(rows, weather ? (*weather)(seconds) : seconds);
    policy.record(outcomes);
    clock += seconds.drafting + seconds.verifying;
    for (int i = 0; i < count; ++i) {
      if (made[i] >= kReplyTokens) made[i] = 0, own[i] = {};
    }
  }
  result.speed = tokens / clock / (count / device.seconds(std::vector(count, 0)).verifying);
  return result;
}

Result expect_share(const Load& load, double share, DraftPolicy& policy) {
  const int count = static_cast<int>(load.acceptance.size());
  double best = 1;
  for (int fixed = 1; fixed < std::min(kBlock, kMaxLogitRows / count); ++fixed) {
    DraftPolicy unused;
    best = std::max(best, simulate(load, unused, fixed).speed);
  }
  Result result = simulate(load, policy);
  const std::string text =
      concat(load.device.name, ", ", count, " at acceptance ", load.acceptance.front(), " to ",
             load.acceptance.back(), load.rated ? ", rated: " : ": ", result.speed,
             " times plain, where the best fixed length gives ", best);
  expect(result.speed >= share * best, text);
  passed(text);
  return result;
}

Result expect_share(const Load& load, double share) {
  DraftPolicy policy;
  return expect_share(load, share, policy);
}

// Half at one rate, and half at the other.
std::vector<double> mixed(int count, double first, double second) {
  std::vector<double> acceptance(count, second);
  std::fill_n(acceptance.begin(), count / 2, first);
  return acceptance;
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  for (const Device& device : {kGpu, kCpu}) {
    for (const double acceptance : {0.3, 0.5, 0.8, 1.0}) {
      expect_share({device, {acceptance}}, 0.95);
    }
    // An always-wrong drafter costs little, and is taken up again when it turns out right.
    DraftPolicy policy;
    expect_share({device, {0}, 512}, 0.97, policy);
    expect_share({device, {0.9}}, 0.9, policy);

    for (const int count : {2, 8, 32, 64}) {
      for (const double acceptance : {0.0, 0.4, 0.7}) {
        expect_share({device, std::vector(count, acceptance), std::max(400, 4000 / count)}, 0.94);
      }
    }
  }

  // Where drafting loses a little, times from a slow spell must not make it seem to win.
  constexpr int kSpells = 16;
  double share = 0;
  for (unsigned seed = 0; seed < kSpells; ++seed) {
    DraftPolicy policy;
    share += simulate({kCpu, std::vector(8, 0.7), 400, false, Weather(seed)}, policy).speed;
  }
  const std::string noisy = concat("on a noisy host: ", share / kSpells, " times plain");
  expect(share / kSpells >= 0.965, noisy);
  passed(noisy);

  // No one length suits these.
  const Result cpu = expect_share({kCpu, mixed(2, 0, 0.9)}, 1.3);
  expect(cpu.drafts.front() < 0.5 && cpu.drafts.back() > 3, "a hopeless request had ",
         cpu.drafts.front(), " drafts a step, and a good one ", cpu.drafts.back());
  expect_share({kCpu, {0, 0.9, 0.9, 0.9}}, 1.1);
  for (const bool rated : {false, true})
    expect_share({kGpu, mixed(32, 0.4, 0.9), 400, rated}, 1.15);

  // Of two requests whose first draft was rejected, one had a drafter that was sure of the rest.
  DraftPolicy policy;
  Acceptance sure, unsure;
  const std::vector<float> high(3, 0.95F), low(3, 0.1F);
  policy.record(std::array{Outcome{&sure, 3, 0, high}, Outcome{&unsure, 3, 0, low}});
  expect(policy.survival(sure, 3).back() > 1.1 * policy.survival(unsure, 3).back(),
         "the drafter's confidence made no difference");
}

}  // namespace draftline::smoke
