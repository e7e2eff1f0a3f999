#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cache/snapshot.h"

namespace draftline {

int common_prefix_length(std::span<const int32_t> a, std::span<const int32_t> b);

// A radix tree of the state that requests have computed. Each edge is the tokens of one page, and
// only a leaf's may be fewer. It shares the pages of requests that are still running, and evicts
// the least recently used of the rest, from the leaves. The engine must be locked to change it.
class PrefixCache {
 public:
  using Tokens = std::vector<int32_t>;

  // Each owner has a tree of its own.
  struct Owner {
    int model;  // 0 for the target, and 1 for a draft model
    std::string scope;
  };
  struct Prefix {
    std::string scope;
    Tokens tokens;
  };

  // Spare checkpoints are the first to go while they take more than a quarter of the `budget`.
  explicit PrefixCache(CacheSize budget);
  PrefixCache(const PrefixCache&) = delete;
  PrefixCache& operator=(const PrefixCache&) = delete;
  ~PrefixCache() { clear(); }

  // `snapshot` is the state of the leading `tokens`. A page that is there already stays.
  void insert(const Owner& owner, std::span<const int32_t> tokens, Snapshot snapshot);
  // The longest prefix of `tokens` that is cached, with its latest checkpoint or `every` one.
  Snapshot find(const Owner& owner, std::span<const int32_t> tokens, bool every = false);
  // The target's leaves, the most recently used first.
  std::vector<Prefix> leaves() const;

  bool empty() const { return root_.children.empty(); }
  // Drops one checkpoint, or one page that no request uses. False if there is none.
  bool evict();
  // An estimate of whether evicting could free that much.
  bool can_free(CacheSize size) const;
  void clear();

 private:
  struct Node;
  struct StoredCheckpoint;
  // A node's or a checkpoint's place in the order of eviction.
  struct Use {
    Node* node;
    StoredCheckpoint* stored;  // null for the node itself
    uint64_t time;
  };
  using Uses = std::list<Use>;

  // A checkpoint, kept at the last node that ends at or before its first position.
  struct StoredCheckpoint {
    Tokens tail;  // from the end of that node to the checkpoint's last position
    Checkpoint checkpoint;
    Uses::iterator use;
  };
  struct ByTokens {
    using is_transparent = void;
    bool operator()(std::span<const int32_t> a, std::span<const int32_t> b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };
  // In sorted order, the edge that shares most with some tokens is next to where they would go.
  using Children = std::map<Tokens, std::unique_ptr<Node>, ByTokens>;
  struct Node {
    Node* parent = nullptr;
    Children::iterator edge;  // its entry in the parent
    Children children;
    Block target, draft;
    std::list<StoredCheckpoint> checkpoints;
    Uses::iterator use;
  };

  Node& add_child(Node& parent, std::span<const int32_t> edge);
  Node& insert_page(Node& parent, std::span<const int32_t> edge, Block target, Block draft);
  void insert_checkpoint(Node& node, std::span<const int32_t> tail, Checkpoint checkpoint);
  void touch(Uses::iterator use);
  void touch_path(Node* node);
  void remove(Node& node, StoredCheckpoint& stored);
  void remove(Node& node);

  // The root's edges are not tokens: each spells an owner.
  Node root_;
  Uses uses_, spare_uses_;  // the least recent first, and every node before its parent
  uint64_t clock_ = 0;
  int64_t spare_bytes_ = 0;
  CacheSize budget_;
};

}  // namespace draftline
