// Continues a prompt with and without drafts. The C++ library deals in token ids, not in text.
#include <iostream>

#include "facade/draftline.h"

namespace {

using namespace draftline;

std::vector<int32_t> generate(const std::shared_ptr<Engine>& engine, DraftSource source) {
  const std::vector<int32_t> prompt = {1, 2, 3, 4};
  const auto session = std::make_shared<Session>(engine, SessionOptions{.source = source});
  Generation generation(session, prompt, {.max_tokens = 32});
  while (generation.finish() == Finish::Running) run_alone(generation, /*seconds=*/0.05);
  return generation.take_tokens();
}

}  // namespace

int main(int count, char** words) try {
  if (count != 2 && count != 3) {
    std::cerr << "usage: generate TARGET.gguf [DRAFTER.gguf]\n";
    return 2;
  }
  const auto drafter = count == 3 ? std::make_unique<GgufFile>(words[2]) : nullptr;
  const auto engine = load_engine(DeviceOptions{}, GgufFile(words[1]), {drafter.get()});

  const auto tokens = generate(engine, drafter ? DraftSource::Model : DraftSource::Ngram);
  for (const int32_t token : tokens) std::cout << token << ' ';
  const bool same = tokens == generate(engine, DraftSource::None);
  std::cout << "\non " << engine->backend().description() << "; same as plain: " << std::boolalpha
            << same << '\n';
  return same ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
