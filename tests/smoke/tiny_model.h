// A random Qwen3 target and a DFlash drafter for it.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace draftline::smoke {

inline constexpr int kVocabulary = 211;
inline constexpr int kWidth = 64;
inline constexpr int kHeads = 4;
inline constexpr int kKvHeads = 2;
inline constexpr int kHeadSize = 32;
inline constexpr int kContext = 512;
inline constexpr float kEpsilon = 1e-5F;
inline constexpr float kRopeBase = 1e4F;
inline constexpr int kTargetLayers = 3;

// The drafter's first layer slides and is causal. Its second sees the whole context and block.
inline constexpr int kDraftLayers = 2;
inline constexpr int kWindow = 24;
inline constexpr int kBlockSize = 8;
inline constexpr int32_t kMaskToken = kVocabulary - 1;
inline constexpr std::array kTaps = {1, 3};

struct Matrix {
  int columns;
  std::vector<float> values;
};

// By GGUF name, without ".weight".
using Weights = std::map<std::string, Matrix>;

enum class Head { None, Selector, Markov, GatedMarkov, RnnMarkov, Domino };

Weights random_target();
Weights random_drafter(Head head = Head::None);
void write_target(const Weights& weights, const std::string& path);
void write_drafter(const Weights& weights, const std::string& path);

std::vector<int32_t> random_tokens(int count, uint32_t seed);

}  // namespace draftline::smoke
