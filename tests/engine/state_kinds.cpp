// Sequence, under a toy model that has auxiliary caches and a recurrence and runs on the host. All
// that it writes for a position is a hash of the tokens so far, so anything stale shows.
#include <array>
#include <cstring>
#include <utility>

#include "smoke.h"

namespace draftline::smoke {
namespace {

constexpr int kContext = 3000;
constexpr int kMostDrafts = 15;
constexpr size_t kWide = 16;  // bytes of recurrent state or input, of which the toy uses four
constexpr int kHistory = 2;

using Word = uint32_t;

Word& word(std::byte* at) { return *reinterpret_cast<Word*>(at); }
Word mix(Word hash, Word token) { return hash * 0x9e3779b1 + token + 1; }

std::vector<Word> hashes_of(const std::vector<int32_t>& tokens) {
  std::vector<Word> hashes{0};  // before each position
  for (const int32_t token : tokens) hashes.push_back(mix(hashes.back(), token));
  return hashes;
}

// Returns the state after the slice, whose own rows are `tokens`.
Word recur(const RecurrentLayout& layer, const SequenceSlice& slice, const int32_t* tokens) {
  const RecurrentView& state_view = slice.state_view;
  std::vector<Word> inputs;
  for (int p = state_view.from; p < slice.position; ++p)
    inputs.push_back(word(layer.input(state_view, p)));
  inputs.insert(inputs.end(), tokens, tokens + slice.rows);
  Word state = state_view.from > 0 ? word(layer.state(state_view)) : 0;
  int position = state_view.from;
  for (const Word input : inputs) {
    if (position >= state_view.to - layer.history) word(layer.input(state_view, position)) = input;
    state = mix(state, input);
    if (++position == state_view.to) word(layer.state(state_view)) = state;
  }
  return state;
}

StateLayout layout_of(std::initializer_list<AuxCache> aux_caches, bool recurrent) {
  StateLayout layout;
  for (const AuxCache& aux_cache : aux_caches) layout.declare(aux_cache);
  for (int i = 0; recurrent && i < 2; ++i) {
    layout.declare({kWide, kWide, kHistory},
                   [](Backend&, const RecurrentLayout& own, const ForwardBatch& batch) {
                     recur(own, batch.slices[0], nullptr);
                   });
  }
  return layout;
}

// Like a real pass, it writes all its rows before the first of them looks back.
void run_aux_caches(const StateLayout& layout, const SequenceSlice& slice,
                    const std::vector<Word>& hashes, bool reads) {
  for (const AuxCache& aux_cache : layout.aux_caches) {
    const int end = (slice.position + slice.rows) / aux_cache.ratio;
    for (int index = slice.position / aux_cache.ratio; index < end; ++index) {
      if (std::byte* row = aux_cache.row(slice.pages, index)) {
        word(row) = hashes[(index + 1) * aux_cache.ratio];
      }
    }
    const int first = PagedCache::first_visible(aux_cache.window, slice.position) / aux_cache.ratio;
    for (int index = first; reads && index < end; ++index) {
      std::byte* row = aux_cache.row(slice.pages, index);
      expect(row && word(row) == hashes[(index + 1) * aux_cache.ratio], "a pass at ",
             slice.position, " finds row ", index, " of auxiliary cache ", aux_cache.table_column,
             row ? " stale" : " missing");
    }
  }
}

std::vector<uint16_t> expected_state(const StateLayout& layout,
                                     const std::vector<int32_t>& tokens) {
  const std::vector<Word> hashes = hashes_of(tokens);
  std::vector<uint16_t> state;
  for (const StatePart& part : layout.parts(static_cast<int>(tokens.size()))) {
    for (int i = 0; i < part.rows; ++i) {
      const int position = part.first_position + i * part.stride;
      const Word value = part.name.starts_with("aux cache")         ? hashes[position + 1]
                         : part.name.starts_with("recurrent state") ? hashes[position]
                                                                    : tokens[position];
      state.resize(state.size() + part.row_bytes / 2);
      std::memcpy(&state[state.size() - part.row_bytes / 2], &value, sizeof value);
    }
  }
  return state;
}

struct Failure : std::exception {};

struct Toy {
  // Runs the next `rows` tokens. A pass that fails leaves rubbish in the recurrent state.
  void run(int rows, RowKind kind, bool fails = false) {
    const std::array chunks{Chunk{&sequence, rows}};
    const PassGuard guard(chunks);
    const std::vector<Word> hashes = hashes_of(sequence.tokens());
    const int end = sequence.computed() + rows;
    const CacheSize bound = pool.used() + sequence.growth(sequence.length(), kMostDrafts);
    const SequenceSlice slice = sequence.stage(rows, kind);
    run_aux_caches(target, slice, hashes, true);
    for (const RecurrentLayout& layer : target.recurrent_layouts) {
      expect(
          recur(layer, slice, &sequence.tokens()[slice.position]) == hashes[slice.position + rows],
          "the recurrence is wrong in a pass at ", slice.position);
      if (fails) word(layer.state(slice.state_view)) = 0;
    }
    if (fails) throw Failure{};
    run_aux_caches(draft, sequence.stage_draft(rows), hashes, false);
    expect(pool.used().tokens <= bound.tokens, "a pass up to ", end, " takes unforeseen pages");
  }

  void catch_up() {
    while (const int backlog = sequence.length() - sequence.computed()) {
      const int rows = sequence.chunk_rows(std::min(backlog, kMaxRows));
      run(rows, RowKind::Prompt);
      sequence.commit(rows);
    }
  }

  void append(int count) {
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) token = below(1000);
    sequence.append(tokens);
  }

  void speculate(bool fails = false) {
    catch_up();
    const int begin = sequence.length(), rows = 1 + below(kMostDrafts + 1), kept = below(rows + 1);
    append(rows);
    run(rows, RowKind::Speculative, fails);
    sequence.commit(rows);
    sequence.rewind(begin + kept);
    expect(sequence.computed() == begin + kept, "rejecting drafts lost committed state");
  }

  void audit() {
    catch_up();
    expect(sequence.target_state() == expected_state(target, sequence.tokens()) &&
               sequence.draft_state() == expected_state(draft, sequence.tokens()),
           "the state of ", sequence.length(), " tokens is wrong");
  }

  // Goes on from a prefix of an earlier text, with the state that the prefix cache has for it.
  void resume() {
    cache.insert({}, sequence.tokens(), sequence.publish(true));
    texts.push_back(sequence.tokens());
    const std::vector<int32_t>& text = texts[below(static_cast<int>(texts.size()))];
    sequence.reset();
    sequence.append(
        std::span(text).first(std::max<int>(std::ssize(text) - below(2) * below(90), 0)));
    sequence.restore(cache.find({}, sequence.tokens()));
    resumed += sequence.computed() > 0 ? 1 : 0;
    for (int i = below(12); i > 0; --i) cache.evict();
  }

  // Goes back to the previous fork, which nothing since may have written to, by way of its bytes.
  void swap_with_fork() {
    std::vector<std::byte> bytes;
    write_snapshot(
        std::exchange(fork, sequence.snapshot()),
        [](const Block& block) {
          return std::vector(block->data(), block->data() + block->bytes());
        },
        [&](auto more) { bytes.insert(bytes.end(), more.begin(), more.end()); });
    const std::vector<int32_t> tokens = std::exchange(fork_tokens, sequence.tokens());
    sequence.reset();
    sequence.append(tokens);
    std::span<const std::byte> rest = bytes;
    Snapshot loaded = read_snapshot(rest, [&](CacheSize size, auto content) {
      Block block = pool.allocate(size);
      std::ranges::copy(content, block->data());
      return block;
    });
    const int length = loaded.length;
    expect(rest.empty() && sequence.can_restore(loaded), "a snapshot does not survive its bytes");
    sequence.restore(std::move(loaded));
    expect(sequence.computed() == length, "a fork has to run tokens again");
  }

  int below(int limit) { return static_cast<int>(mix_counter(1, draws++) % limit); }

  Backend& backend;
  const StateLayout& target;
  StateLayout draft = layout_of({{4, 1, 40}}, false);
  Sequence sequence{backend, kContext, target, &draft, kMostDrafts + 1};
  PagePool pool = sequence.pool();
  PrefixCache cache{{1 << 20, 1 << 20}};
  std::vector<std::vector<int32_t>> texts;
  int resumed = 0;
  Snapshot fork;
  std::vector<int32_t> fork_tokens;
  uint64_t draws = 0;
};

void check_any_moves(Toy toy) {
  constexpr std::array kDistances{1, 3, 9, 64, 70, 200, 600, 1100};
  for (int move = 0; move < 1500; ++move) {
    const int length = toy.sequence.length(), distance = kDistances[toy.below(kDistances.size())];
    const int choice = toy.below(23);
    if (choice < 5 || length > kContext - 1200) {
      const int kept = std::max(length - distance, 0), promised = toy.sequence.resumable(kept);
      toy.sequence.rewind(kept);
      expect(toy.sequence.computed() == promised, "a rewind keeps other than it promised");
    } else if (choice < 11) {
      toy.append(distance);
    } else if (choice < 16) {
      for (int i = 0; i < std::min(distance, 60); ++i) toy.speculate();
    } else if (choice < 17) {
      try {
        toy.speculate(true);
      } catch (const Failure&) {
        toy.audit();
      }
    } else if (choice < 19) {
      toy.resume();
    } else if (choice < 20) {
      toy.swap_with_fork();
    } else {
      toy.audit();
    }
  }
  expect(toy.resumed > 20, "the prefix cache served only ", toy.resumed, " texts");
  toy.sequence.reset();
  toy.fork = {};
  while (toy.cache.evict()) {
  }
  expect(toy.pool.used().fits({}), "memory is left that nothing holds");
}

void check_checkpoints(Toy toy) {
  std::vector<int> prompts;
  for (int turn = 0; turn < 3; ++turn) {
    toy.append(100);
    prompts.push_back(toy.sequence.length());
    while (toy.sequence.length() < prompts.back() + 800) toy.speculate();
  }
  for (int turn = 2; turn >= 0; --turn) {
    const size_t bytes = toy.sequence.target_bytes() + toy.sequence.draft_bytes();
    expect(std::cmp_equal(toy.pool.used().bytes, bytes), "the pool miscounts its bytes");
    toy.sequence.rewind(prompts[turn] - 2);
    expect(toy.sequence.pending() == 0, "turn ", turn, " resumes at ", toy.sequence.computed());
    toy.audit();
  }
}

}  // namespace

void check(const DeviceOptions& /*device*/) {
  const auto backend = open_backend({"cpu", 1});
  const StateLayout rings =
      layout_of({{4, 4}, {8, 128}, {4, 1, 8}, {12, 1, 128}, {4, 4, 128}}, false);
  const StateLayout recurrent = layout_of({}, true), both = layout_of({{4}, {4, 1, 700}}, true);
  for (const StateLayout* layout : {&rings, &recurrent, &both}) {
    check_any_moves({*backend, *layout});
    check_checkpoints({*backend, *layout});
    passed(layout->aux_caches.size(), " auxiliary caches and ", layout->recurrent_layouts.size(),
           " recurrences");
  }
}

}  // namespace draftline::smoke
