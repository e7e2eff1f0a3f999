#include "speculate/model_drafter.h"

#include <algorithm>
#include <utility>

#include "speculate/draft_policy.h"

namespace draftline {
namespace {

// When all its drafts were accepted, a follower lacks the last of them and the target's own token.
constexpr int kUsualBacklog = 2;

int backlog(const Sequence& sequence) { return sequence.length() - sequence.computed(); }

void check_table(std::span<const int32_t> table, int size, int least, int limit) {
  const auto within = [&](int32_t id) { return id >= least && id < limit; };
  if (std::ssize(table) != size || !std::ranges::all_of(table, within)) {
    fail(Fault::Mismatch, "the table of shared tokens does not fit the two models");
  }
}

}  // namespace

ModelDrafter::ModelDrafter(const std::shared_ptr<Backend>& backend, const std::string& path,
                           TokenMap map, int target_vocabulary)
    : engine_(backend, path, std::nullopt), to_drafter_(std::move(map.to_drafter)) {
  const int vocabulary = engine_.shape().vocabulary;
  check_table(to_drafter_, target_vocabulary, 0, vocabulary);
  check_table(map.to_target, vocabulary, -1, target_vocabulary);

  std::vector<uint32_t> allowed(ceil_div(vocabulary, 32));
  bool masked = false, renumbered = false;
  for (int32_t token = 0; token < vocabulary; ++token) {
    int32_t& id = map.to_target[token];
    allowed[token / 32] |= (id >= 0 ? 1U : 0U) << token % 32;
    masked = masked || id < 0;
    renumbered = renumbered || (id >= 0 && id != token);
    id = std::max(id, 0);
  }
  if (masked) allowed_ = Buffer<uint32_t>(*backend, allowed);
  if (renumbered) ids_ = Buffer<int32_t>(*backend, map.to_target);
}

// Drafts and filler rows may run past the session's context, and the text past the model's own.
std::unique_ptr<Follower> ModelDrafter::new_follower(int context) {
  return std::unique_ptr<Follower>(
      new Follower{engine_.new_sequence(context + 2 * (kMaxDrafts + 1), false)});
}

// Keeps the drafts that came true. The anchor is always run again, as its logits were not kept.
void ModelDrafter::follow(const Job& job) const {
  auto& [sequence, agreed] = *job.follower;
  const int anchor = static_cast<int>(job.text.size()) - 1;
  const int limit = std::min(anchor, sequence.length());
  int kept = std::min(agreed, limit);
  while (kept < limit && sequence.tokens()[kept] == to_drafter_[job.text[kept]]) ++kept;
  sequence.rewind(kept);
  for (const int32_t token : job.text.subspan(kept)) sequence.append({&to_drafter_[token], 1});
  agreed = anchor;
}

void ModelDrafter::read_prompts(std::span<const Job> jobs, bool padded) {
  for (const Job& job : jobs) follow(job);
  read_chunk(jobs, padded, Rows::Prompt);
}

void ModelDrafter::catch_up(std::span<const Job> jobs, bool padded) {
  for (const Job& job : jobs) follow(job);
  prefill(jobs, padded);
}

// False if nothing was left to read.
bool ModelDrafter::read_chunk(std::span<const Job> jobs, bool padded, Rows kind) {
  const int share = kMaxLogitRows / size_class(static_cast<int>(jobs.size()));
  const int most = std::min(recurrent() ? kMaxDrafts + 1 : kUsualBacklog, share);
  std::vector<Run> runs;
  int rows = 0;
  for (const Job& job : jobs) {
    Sequence& sequence = job.follower->sequence;
    if (backlog(sequence) <= most || rows == kMaxRows) continue;
    runs.push_back(
        {&sequence, sequence.until_fork(std::min(backlog(sequence) - 1, kMaxRows - rows))});
    rows += runs.back().rows;
  }
  if (runs.empty()) return false;
  engine_.prefill(std::move(runs), padded || engine_.captures_graphs(), kind);
  return true;
}

void ModelDrafter::prefill(std::span<const Job> jobs, bool padded) {
  while (read_chunk(jobs, padded, Rows::Backlog)) {
  }
}

std::vector<Guess> ModelDrafter::guess(std::span<const Job> jobs, bool padded) {
  prefill(jobs, padded);
  std::vector<Request> requests;
  int rows = 0;
  for (const Job& job : jobs) {
    requests.push_back({.sequence = &job.follower->sequence,
                        .sampling = job.sampling,
                        .prompt_length = job.prompt_length});
    if (padded) rows = std::max(rows, backlog(job.follower->sequence));
  }
  if (const int size = size_class(static_cast<int>(jobs.size()));
      padded && size > std::ssize(jobs)) {
    requests.resize(size, {.sequence = &engine_.filler(1, false)});
  }
  const std::vector<Guess> guesses = engine_.guess(requests, rows, allowed_.data(), ids_.data());
  for (size_t i = 0; i < jobs.size(); ++i) {
    Sequence& sequence = jobs[i].follower->sequence;
    // Recurrent state cannot take committed drafts back, so each pass runs them all again.
    const int end = recurrent() ? static_cast<int>(jobs[i].text.size()) : sequence.length();
    sequence.commit(std::max(end - sequence.computed(), 0));
    sequence.append({&to_drafter_[guesses[i].token], 1});
  }
  return guesses;
}

std::vector<Proposal> ModelDrafter::draft(std::span<const Job> jobs, bool padded,
                                          const Persist& persist) {
  std::vector<Proposal> proposals(jobs.size());
  for (const Job& job : jobs) follow(job);
  for (int made = 0;; ++made) {
    std::vector<Job> active;
    std::vector<Proposal*> results;
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (std::ssize(proposals[i].tokens) < made || made == jobs[i].drafts) continue;
      if (made > 0 && persist && !persist(proposals[i].confidence)) continue;
      active.push_back(jobs[i]);
      results.push_back(&proposals[i]);
    }
    if (active.empty()) return proposals;
    const std::vector<Guess> guesses = guess(active, padded);
    for (size_t i = 0; i < results.size(); ++i) {
      results[i]->tokens.push_back(guesses[i].token);
      results[i]->confidence.push_back(guesses[i].confidence);
    }
  }
}

}  // namespace draftline
