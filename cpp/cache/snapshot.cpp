// Serializes snapshots, for saved sessions.
#include "cache/snapshot.h"

#include <cstring>
#include <limits>
#include <unordered_map>
#include <utility>

#include "core/error.h"

namespace draftline {
namespace {

// Every number is an int64. A list is its length and then its items. A block is its number in order
// of first appearance, where 0 is null; the first appearance goes on with its size and content.
class SnapshotWriter {
 public:
  SnapshotWriter(const FetchBlock& fetch, const ByteSink& sink) : fetch_(fetch), sink_(sink) {}

  template <typename... Fields>
  void fields(const Fields&... each) {
    (put(each), ...);
  }

 private:
  void put(int64_t number) { sink_(std::as_bytes(std::span(&number, 1))); }
  void put(const Checkpoint& c) {
    fields(c.first, c.last, c.spare, c.target, c.draft, c.recurrent);
  }
  template <typename T>
  void put(const std::vector<T>& list) {
    put(std::ssize(list));
    for (const T& item : list) put(item);
  }
  void put(const Block& block) {
    const auto [entry, is_new] = numbers_.try_emplace(block.get(), std::ssize(numbers_));
    put(entry->second);
    if (!is_new) return;
    fields(block->size().bytes, block->size().tokens);
    sink_(fetch_(block));
  }

  const FetchBlock& fetch_;
  const ByteSink& sink_;
  std::unordered_map<const Allocation*, int64_t> numbers_{{nullptr, 0}};
};

class SnapshotReader {
 public:
  SnapshotReader(std::span<const std::byte>& bytes, const UploadBlock& upload)
      : bytes_(bytes), upload_(upload) {}

  template <typename... Fields>
  void fields(Fields&... each) {
    (get(each), ...);
  }

 private:
  std::span<const std::byte> take(size_t count) {
    if (count > bytes_.size()) fail(Fault::Format, "its cache ends too soon");
    return std::exchange(bytes_, bytes_.subspan(count)).first(count);
  }
  int64_t number(int64_t most) {
    int64_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    if (value < 0 || value > most) fail(Fault::Format, "its cache has a number out of range");
    return value;
  }

  void get(int& value) { value = static_cast<int>(number(std::numeric_limits<int>::max())); }
  void get(bool& value) { value = number(1) == 1; }
  void get(Checkpoint& c) { fields(c.first, c.last, c.spare, c.target, c.draft, c.recurrent); }
  template <typename T>
  void get(std::vector<T>& list) {
    for (int64_t left = number(std::ssize(bytes_)); left > 0; --left) get(list.emplace_back());
  }
  void get(Block& block) {
    const int64_t index = number(std::ssize(blocks_));
    if (index == std::ssize(blocks_)) {
      const CacheSize size{number(std::ssize(bytes_)), number(std::ssize(bytes_))};
      blocks_.push_back(upload_(size, take(size.bytes)));
    }
    block = blocks_[index];
  }

  std::span<const std::byte>& bytes_;
  const UploadBlock& upload_;
  std::vector<Block> blocks_{nullptr};
};

}  // namespace

std::vector<const Block*> Checkpoint::blocks() const {
  std::vector<const Block*> all;
  if (recurrent) all.push_back(&recurrent);
  for (const WindowPages* windows : {&target, &draft}) {
    for (const std::vector<Block>& pages : *windows) {
      for (const Block& page : pages) all.push_back(&page);
    }
  }
  return all;
}

void write_snapshot(const Snapshot& snapshot, const FetchBlock& fetch, const ByteSink& sink) {
  SnapshotWriter(fetch, sink)
      .fields(snapshot.length, snapshot.target, snapshot.draft, snapshot.checkpoints);
}

Snapshot read_snapshot(std::span<const std::byte>& bytes, const UploadBlock& upload) {
  Snapshot snapshot;
  SnapshotReader(bytes, upload)
      .fields(snapshot.length, snapshot.target, snapshot.draft, snapshot.checkpoints);
  return snapshot;
}

}  // namespace draftline
