// A sequence's state at one moment. The same type is a fork, a match in the prefix cache and the
// content of a saved session. It shares its blocks, and nobody writes to the rows that it covers.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "cache/page_pool.h"

namespace draftline {

// For each sliding window of a cache, consecutive pages from the first that a position sees.
using WindowPages = std::vector<std::vector<Block>>;

// The state that later tokens overwrite: sliding windows and recurrent layers. With the pages of
// full attention, it resumes a sequence at any position from `first` to `last`.
struct Checkpoint {
  int first = 0;
  int last = 0;
  bool spare = false;  // taken in case a prompt is edited here, and not because one is known to be
  WindowPages target, draft;
  Block recurrent;  // the state at `first`, and the inputs logged around it

  std::vector<const Block*> blocks() const;
};

struct Snapshot {
  int length = 0;
  // The pages of the layers with full attention, up to `length`. Null for a cache without any.
  std::vector<Block> target, draft;
  std::vector<Checkpoint> checkpoints;
};

// Moves one block's content from the device to the host, or the other way.
using FetchBlock = std::function<std::vector<std::byte>(const Block&)>;
using UploadBlock = std::function<Block(CacheSize, std::span<const std::byte>)>;
using ByteSink = std::function<void(std::span<const std::byte>)>;

// The bytes hold raw pages, so only the same build, device and model can use them. A block that
// checkpoints share is written once.
void write_snapshot(const Snapshot& snapshot, const FetchBlock& fetch, const ByteSink& sink);
// Takes one snapshot off the front of `bytes`. Sequence::can_restore checks what it says.
Snapshot read_snapshot(std::span<const std::byte>& bytes, const UploadBlock& upload);

}  // namespace draftline
