// A random target and a block drafter for it, each of Qwen3's layers or of Gemma 4's.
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

// A Gemma 4 target's last layer is global, and the others slide. A global layer has wider heads,
// turns only their first pairs, and takes its values from its keys. A drafter's are all of that
// kind.
inline constexpr int kGlobalHeadSize = 64;
inline constexpr int kTurningPairs = 8;
inline constexpr int kTargetWindow = 40;
inline constexpr float kSoftcap = 4;

struct Matrix {
  int columns;
  std::vector<float> values;
};

// By GGUF name, without ".weight".
using Weights = std::map<std::string, Matrix>;

enum class Head { None, Selector, Markov, GatedMarkov, RnnMarkov, Domino };

// Lfm2 is for targets only. Its first layer is recurrent, and the others are Qwen3's.
enum class Family { Qwen3, Gemma4, Lfm2 };

inline bool is_gemma(const Weights& weights) { return weights.contains("blk.0.post_ffw_norm"); }

Weights random_target(Family family = Family::Qwen3);
Weights random_drafter(Head head = Head::None, Family family = Family::Qwen3);
void write_target(const Weights& weights, const std::string& path);
void write_drafter(const Weights& weights, const Weights& target, const std::string& path);

// A Qwen3.5 target of attention layers with its MTP head, or the MTP head of the Gemma 4 target.
void write_mtp(Family family, const std::string& path);

std::vector<int32_t> random_tokens(int count, uint32_t seed);

}  // namespace draftline::smoke
