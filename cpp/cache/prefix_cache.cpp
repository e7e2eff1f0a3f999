// The prefix cache's radix tree: insertion, longest-prefix lookup and LRU eviction of pages and
// checkpoints.
#include "cache/prefix_cache.h"

#include <iterator>
#include <utility>

#include "ops/batch.h"

namespace draftline {
namespace {

PrefixCache::Tokens spell(const PrefixCache::Owner& owner) {
  PrefixCache::Tokens edge{owner.model};
  edge.insert(edge.end(), owner.scope.begin(), owner.scope.end());
  return edge;
}

std::span<const int32_t> page_of(std::span<const int32_t> tokens, size_t page) {
  const std::span<const int32_t> rest = tokens.subspan(page * kPageSize);
  return rest.first(std::min<size_t>(rest.size(), kPageSize));
}

int64_t bytes_of(const Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const Block* block : checkpoint.blocks()) bytes += (*block)->size().bytes;
  return bytes;
}

bool in_use(const Block& page) { return page.use_count() > 1; }

}  // namespace

int common_prefix_length(std::span<const int32_t> a, std::span<const int32_t> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

PrefixCache::PrefixCache(CacheSize budget) : budget_(budget) {}

PrefixCache::Node& PrefixCache::add_child(Node& parent, std::span<const int32_t> edge) {
  Uses use(1);  // allocated first, so that running out of memory leaves no node without one
  const auto entry =
      parent.children.emplace(Tokens(edge.begin(), edge.end()), std::make_unique<Node>()).first;
  Node& node = *entry->second;
  node.parent = &parent;
  node.edge = entry;
  node.use = use.begin();
  *node.use = {&node, nullptr, ++clock_};
  uses_.splice(uses_.end(), use);
  return node;
}

PrefixCache::Node& PrefixCache::insert_page(Node& parent, std::span<const int32_t> edge,
                                            Block target, Block draft) {
  const auto next = parent.children.lower_bound(edge);
  if (next != parent.children.end() &&
      common_prefix_length(edge, next->first) == std::ssize(edge)) {
    return *next->second;
  }
  if (next != parent.children.begin()) {
    const auto& [shorter, leaf] = *std::prev(next);
    if (common_prefix_length(edge, shorter) == std::ssize(shorter)) remove(*leaf);
  }
  Node& node = add_child(parent, edge);
  node.target = std::move(target);
  node.draft = std::move(draft);
  return node;
}

void PrefixCache::insert_checkpoint(Node& node, std::span<const int32_t> tail,
                                    Checkpoint checkpoint) {
  for (const StoredCheckpoint& stored : node.checkpoints) {
    if (stored.checkpoint.first <= checkpoint.first &&
        common_prefix_length(tail, stored.tail) == std::ssize(tail)) {
      return;
    }
  }
  const bool spare = checkpoint.spare;
  const int64_t bytes = bytes_of(checkpoint);
  Uses use(1);
  StoredCheckpoint& stored = node.checkpoints.emplace_back(
      StoredCheckpoint{Tokens(tail.begin(), tail.end()), std::move(checkpoint), use.begin()});
  *stored.use = {&node, &stored, ++clock_};
  Uses& uses = spare ? spare_uses_ : uses_;
  uses.splice(uses.end(), use);
  if (spare) spare_bytes_ += bytes;
}

void PrefixCache::insert(const Owner& owner, std::span<const int32_t> tokens, Snapshot snapshot) {
  if (snapshot.length == 0) return;
  tokens = tokens.first(snapshot.length);
  const Tokens name = spell(owner);
  const auto tree = root_.children.find(name);
  std::vector<Node*> path{tree == root_.children.end() ? &add_child(root_, name)
                                                       : tree->second.get()};
  for (size_t page = 0; page < snapshot.target.size(); ++page) {
    path.push_back(&insert_page(*path.back(), page_of(tokens, page),
                                std::move(snapshot.target[page]), std::move(snapshot.draft[page])));
  }
  for (Checkpoint& checkpoint : snapshot.checkpoints) {
    const size_t depth = checkpoint.first / kPageSize;
    const auto tail = tokens.first(checkpoint.last).subspan(depth * kPageSize);
    insert_checkpoint(*path[depth], tail, std::move(checkpoint));
  }
  touch_path(path.back());
  // A model without full attention has nodes that hold no memory, which the budget would not bound.
  const int64_t most = std::min<int64_t>(budget_.tokens, 1 << 24) / 8 + 1024;
  if (path.back()->target) return;
  while (std::ssize(uses_) > most && evict()) {
  }
}

Snapshot PrefixCache::find(const Owner& owner, std::span<const int32_t> tokens, bool every) {
  Snapshot found;
  const auto tree = root_.children.find(spell(owner));
  if (tree == root_.children.end()) return found;
  std::vector<Node*> path{tree->second.get()};
  for (int matched = kPageSize; matched == kPageSize;) {
    const Children& children = path.back()->children;
    const std::span<const int32_t> edge = page_of(tokens, path.size() - 1);
    auto best = children.lower_bound(edge);
    const auto shared = [&](auto child) {
      return child == children.end() ? 0 : common_prefix_length(edge, child->first);
    };
    if (best != children.begin() && shared(std::prev(best)) > shared(best)) --best;
    matched = shared(best);
    if (matched == 0) break;
    path.push_back(best->second.get());
    found.length += matched;
    found.target.push_back(path.back()->target);
    found.draft.push_back(path.back()->draft);
  }

  struct Candidate {
    StoredCheckpoint* stored;
    int last;  // as far as the checkpoint's tokens are these
  };
  std::vector<Candidate> candidates;
  for (int depth = 0; depth * kPageSize <= found.length; ++depth) {
    const auto rest = tokens.first(found.length).subspan(size_t{kPageSize} * depth);
    for (StoredCheckpoint& stored : path[depth]->checkpoints) {
      const int last = depth * kPageSize + common_prefix_length(rest, stored.tail);
      if (last >= stored.checkpoint.first) candidates.push_back({&stored, last});
    }
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::last);
  if (!every && !candidates.empty()) {
    candidates.erase(candidates.begin(), candidates.end() - 1);
    StoredCheckpoint& used = *candidates.front().stored;
    if (std::exchange(used.checkpoint.spare, false)) {
      spare_bytes_ -= bytes_of(used.checkpoint);
      uses_.splice(uses_.end(), spare_uses_, used.use);
    }
    touch(used.use);
  }
  for (const auto& [stored, last] : candidates) {
    found.checkpoints.emplace_back(stored->checkpoint).last = last;
  }
  if (!every) touch_path(path.back());
  return found;
}

std::vector<PrefixCache::Prefix> PrefixCache::leaves() const {
  std::vector<Prefix> prefixes;
  for (auto use = uses_.rbegin(); use != uses_.rend(); ++use) {
    if (use->stored || !use->node->children.empty()) continue;
    std::vector<const Tokens*> edges;  // from the leaf up to the owner
    for (const Node* node = use->node; node->parent; node = node->parent) {
      edges.push_back(&node->edge->first);
    }
    const Tokens& owner = *edges.back();
    if (owner.front() != 0 || edges.size() == 1) continue;
    Prefix& prefix = prefixes.emplace_back(Prefix{{owner.begin() + 1, owner.end()}});
    for (auto edge = edges.rbegin() + 1; edge != edges.rend(); ++edge) {
      prefix.tokens.insert(prefix.tokens.end(), (*edge)->begin(), (*edge)->end());
    }
  }
  return prefixes;
}

void PrefixCache::touch(Uses::iterator use) {
  use->time = ++clock_;
  uses_.splice(uses_.end(), uses_, use);
}

void PrefixCache::touch_path(Node* node) {
  for (; node->parent; node = node->parent) touch(node->use);
}

void PrefixCache::remove(Node& node, StoredCheckpoint& stored) {
  if (stored.checkpoint.spare) spare_bytes_ -= bytes_of(stored.checkpoint);
  (stored.checkpoint.spare ? spare_uses_ : uses_).erase(stored.use);
  node.checkpoints.remove_if([&](const StoredCheckpoint& each) { return &each == &stored; });
}

void PrefixCache::remove(Node& node) {
  while (!node.checkpoints.empty()) remove(node, node.checkpoints.front());
  uses_.erase(node.use);
  node.parent->children.erase(node.edge);
}

bool PrefixCache::evict() {
  const auto spare_goes_first = [&] {
    return !spare_uses_.empty() &&
           (spare_bytes_ > budget_.bytes / 4 || spare_uses_.front().time < uses_.front().time);
  };
  for (size_t left = uses_.size(); left > 0 && !spare_goes_first(); --left) {
    const auto [node, stored, time] = uses_.front();
    if (!stored && (!node->children.empty() || in_use(node->target))) {
      touch(uses_.begin());
      continue;
    }
    stored ? remove(*node, *stored) : remove(*node);
    return true;
  }
  if (spare_uses_.empty()) return false;
  remove(*spare_uses_.front().node, *spare_uses_.front().stored);
  return true;
}

// Neighbouring checkpoints share their windows' pages, so each counts for its part.
bool PrefixCache::can_free(CacheSize size) const {
  CacheSize freed;
  for (const Uses* uses : {&spare_uses_, &uses_}) {
    for (const auto& [node, stored, time] : *uses) {
      if (size.fits(freed)) return true;
      if (stored) {
        for (const Block* block : stored->checkpoint.blocks()) {
          const CacheSize whole = (*block)->size();
          freed += {whole.bytes / block->use_count(), whole.tokens / block->use_count()};
        }
      } else if (!in_use(node->target)) {
        if (node->target) freed += node->target->size();
        if (node->draft) freed += node->draft->size();
      }
    }
  }
  return size.fits(freed);
}

// Leaf by leaf, since a long prompt's path is too deep for destructors that call each other.
void PrefixCache::clear() {
  for (Node* node = &root_; node->parent || !node->children.empty();) {
    if (node->children.empty()) {
      remove(*std::exchange(node, node->parent));
    } else {
      node = node->children.begin()->second.get();
    }
  }
}

}  // namespace draftline
