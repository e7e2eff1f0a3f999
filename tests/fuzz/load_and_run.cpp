// The fuzz target. Files may be refused with an Error, but what loads must run and keep the
// promise.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <string_view>

#include "cpu/backend.h"
#include "facade/draftline.h"
#include "input.h"
#include "models/registry.h"

namespace draftline::fuzz {
namespace {

constexpr size_t kMostBytes = size_t{96} << 20;  // of a model that is run
constexpr size_t kMostWork = size_t{256} << 20;  // its weights' bytes times the prompt's length
constexpr int kReply = 3;

[[noreturn]] void report(const std::string& finding) {
  std::cerr << "FINDING: " << finding << '\n';
  std::abort();
}

// The parser alone, on a buffer whose end the sanitizer watches.
void parse_exactly(std::string_view header) try {
  parse_gguf("header", std::as_bytes(std::span(header)));
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

// What `draftline inspect` does. It takes files of any size.
Footprint check(const std::deque<MemoryFile>& files) {
  const GgufFile first(files.front().path());
  Loader loader(first, cpu::traits());
  if (is_drafter(first.metadata())) {
    load_drafter(loader, nullptr)->shape().draft_bytes(kMaxContext, kMaxDrafts + 1, true);
    return {.buffers = SIZE_MAX};
  }
  const std::unique_ptr<Target> target = load_target(loader);
  const ModelShape& shape = target->shape();
  shape.bytes_per_token();
  shape.target_bytes(shape.context, kMaxDrafts);
  Footprint footprint = loader.footprint();
  footprint.buffers += shape.target_bytes(kMaxRows, kMaxDrafts);
  if (files.size() == 1) return footprint;
  const GgufFile second(files.back().path());
  Loader draft_loader(second, cpu::traits());
  load_drafter(draft_loader, target.get());
  return footprint += draft_loader.footprint();
}

std::vector<int32_t> reply(const std::shared_ptr<Session>& session, std::span<const int32_t> prompt,
                           const Sampling& sampling) {
  Generation generation(session, prompt,
                        {.max_tokens = kReply, .sampling = sampling, .alternatives = 2});
  while (generation.finish() == Finish::Running) run_alone(generation, 1);
  std::vector<int32_t> tokens = generation.take_tokens();
  check_ids(tokens, session->vocabulary(), "the drawn token");
  return tokens;
}

// A prefill and steps with drafts, then the same reply after a rewind, and then without drafts.
void run(const std::shared_ptr<Engine>& engine, int length, bool greedy) {
  const int context = std::min(engine->shape().context, length + kReply);
  std::vector<int32_t> prompt(std::min(length, context - 1));
  if (prompt.empty()) return;
  for (size_t i = 0; i < prompt.size(); ++i) {
    prompt[i] = static_cast<int32_t>((i * 7 + 1) % engine->shape().vocabulary);
  }
  Sampling sampling;
  if (!greedy) {
    sampling = {.temperature = 2, .top_k = 20, .top_p = 0.9F, .repetition_penalty = 1.1F};
  }
  SessionOptions options{.context = context, .source = DraftSource::Model};
  if (!engine->drafter()) {
    options.source = DraftSource::Function;
    options.function = [](const auto& tokens) { return std::vector(2, tokens.back()); };
  }
  options.draft_tokens = engine->drafter() ? engine->drafter()->max_drafts(false) : 2;
  const auto drafted = std::make_shared<Session>(engine, options);
  const std::vector<int32_t> tokens = reply(drafted, prompt, sampling);
  drafted->rewind(static_cast<int>(prompt.size()) / 2);
  check_ids(drafted->propose(0).tokens, drafted->vocabulary(), "the drafted token");
  if (reply(drafted, prompt, sampling) != tokens) report("a rewind changed the reply");
  const auto plain = std::make_shared<Session>(engine, SessionOptions{context});
  if (reply(plain, prompt, sampling) != tokens) report("drafts changed the reply");
}

// Whether the files were accepted.
bool test(std::string_view input) {
  std::deque<MemoryFile> files;
  std::shared_ptr<Engine> engine;
  int length = 0;
  try {
    bool filled = true;
    for (const std::string_view header : split_headers(input)) {
      parse_exactly(header);
      filled &= files.emplace_back(header).fill();
    }
    const Footprint footprint = check(files);
    length = files.front().parse().metadata.integer("fuzz.prompt", 1, 2 * kMaxRows, 3);
    if (!filled || footprint.buffers > kMostBytes || footprint.weights * length > kMostWork)
      return true;
    const GgufFile target(files.front().path()), drafter(files.back().path());
    engine = load_engine({"cpu", 1, "portable"}, target, {files.size() > 1 ? &drafter : nullptr});
  } catch (const Error&) {
    return false;
  }
  run(engine, length, length % 2 != 0);
  return true;
}

}  // namespace
}  // namespace draftline::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  // Refused files stay out of the corpus. They would crowd it, and their mutations get no further.
  return draftline::fuzz::test({reinterpret_cast<const char*>(data), size}) ? 0 : -1;
}
