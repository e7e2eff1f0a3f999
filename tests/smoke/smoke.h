// What the smoke executables share. This library has their main(), which calls check().
#pragma once

#include <iostream>
#include <memory>
#include <span>
#include <stdexcept>

#include "core/error.h"
#include "facade/draftline.h"
#include "tiny_model.h"

namespace draftline::smoke {

// Each executable defines this, and throws on a mismatch.
void check(const DeviceOptions& device);

template <typename... Parts>
void expect(bool holds, const Parts&... problem) {
  if (!holds) throw std::runtime_error(concat(problem...));
}

template <typename... Parts>
void passed(const Parts&... what) {
  std::cout << "ok: " << concat(what...) << '\n' << std::flush;
}

// Writes a model to a temporary file and opens it. The mapping outlives the file.
std::unique_ptr<GgufFile> target_file(const Weights& target);
std::unique_ptr<GgufFile> drafter_file(const Weights& drafter, const Weights& target);
std::unique_ptr<GgufFile> mtp_file(Family family);
// For the tiny target as its own draft model. Two tokens change places, so that it samples as a
// model with another tokenizer does.
TokenMap swapped_tokens();

// The tiny models, written to temporary files and loaded from there.
struct Models {
  explicit Models(const DeviceOptions& device, Head head = Head::None,
                  const DraftOptions& options = {}, Family target_family = Family::Qwen3,
                  Family draft_family = Family::Qwen3);

  // Returns the largest error as a share of the logits' spread, and throws if that is too much.
  double compare(std::span<const float> actual, std::span<const double> expected) const;

  Weights target;
  Weights drafter;
  std::shared_ptr<Engine> engine;
};

}  // namespace draftline::smoke
