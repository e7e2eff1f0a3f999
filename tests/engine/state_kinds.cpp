// Sequence, under a toy model that has tracks and a recurrence and runs on the host. All that it
// writes for a position is a hash of the tokens so far, so anything stale shows.
#include <array>
#include <cstring>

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

// Returns the state after the segment, whose own rows are `tokens`.
Word recur(const Recurrence& layer, const Segment& segment, const int32_t* tokens) {
  const Carry& carry = segment.carry;
  std::vector<Word> inputs;
  for (int p = carry.from; p < segment.position; ++p) inputs.push_back(word(layer.input(carry, p)));
  inputs.insert(inputs.end(), tokens, tokens + segment.rows);
  Word state = carry.from > 0 ? word(layer.state(carry)) : 0;
  int position = carry.from;
  for (const Word input : inputs) {
    if (position >= carry.to - layer.history) word(layer.input(carry, position)) = input;
    state = mix(state, input);
    if (++position == carry.to) word(layer.state(carry)) = state;
  }
  return state;
}

StateLayout layout_of(std::initializer_list<Track> tracks, bool recurrent) {
  StateLayout layout;
  for (const Track& track : tracks) layout.declare(track);
  for (int i = 0; recurrent && i < 2; ++i) {
    layout.declare({kWide, kWide, kHistory}, [](Backend&, const Recurrence& own, const Step& step) {
      recur(own, step.segments[0], nullptr);
    });
  }
  return layout;
}

// Like a real pass, it writes all its rows before the first of them looks back.
void run_tracks(const StateLayout& layout, const Segment& segment, const std::vector<Word>& hashes,
                bool reads) {
  for (const Track& track : layout.tracks) {
    const int end = (segment.position + segment.rows) / track.ratio;
    for (int index = segment.position / track.ratio; index < end; ++index) {
      if (std::byte* row = track.row(segment.pages, index)) {
        word(row) = hashes[(index + 1) * track.ratio];
      }
    }
    const int first = PagedCache::first_visible(track.window, segment.position) / track.ratio;
    for (int index = first; reads && index < end; ++index) {
      std::byte* row = track.row(segment.pages, index);
      expect(row && word(row) == hashes[(index + 1) * track.ratio], "a pass at ", segment.position,
             " finds row ", index, " of track ", track.layer, row ? " stale" : " missing");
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
      const Word value = part.name.starts_with("track")             ? hashes[position + 1]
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
  void run(int rows, Rows kind, bool fails = false) {
    const std::array runs{Run{&sequence, rows}};
    const PassGuard guard(runs);
    const std::vector<Word> hashes = hashes_of(sequence.tokens());
    const Segment segment = sequence.stage(rows, kind);
    run_tracks(target, segment, hashes, true);
    for (const Recurrence& layer : target.recurrences) {
      expect(recur(layer, segment, &sequence.tokens()[segment.position]) ==
                 hashes[segment.position + rows],
             "the recurrence is wrong in a pass at ", segment.position);
      if (fails) word(layer.state(segment.carry)) = 0;
    }
    if (fails) throw Failure{};
    run_tracks(draft, sequence.stage_draft(rows), hashes, false);
    expect(sequence.target_bytes() <= target.target_bytes(sequence.extent(), kMostDrafts),
           "the target takes more memory than its layout says");
  }

  void catch_up() {
    while (const int backlog = sequence.length() - sequence.computed()) {
      const int rows = sequence.until_fork(std::min(backlog, kMaxRows));
      run(rows, Rows::Prompt);
      sequence.commit(rows);
    }
  }

  void append(int count) {
    std::vector<int32_t> tokens(count);
    for (int32_t& token : tokens) token = below(1000);
    sequence.append(tokens);
  }

  void cycle(bool fails = false) {
    catch_up();
    const int begin = sequence.length(), rows = 1 + below(kMostDrafts + 1), kept = below(rows + 1);
    append(rows);
    run(rows, Rows::Tentative, fails);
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

  int below(int limit) { return static_cast<int>(mix_counter(1, draws++) % limit); }

  Backend& backend;
  const StateLayout& target;
  StateLayout draft = layout_of({{4, 1, 40}}, false);
  Sequence sequence{backend, kContext, target, &draft, kMostDrafts + 1};
  uint64_t draws = 0;
};

void check_any_moves(Toy toy) {
  constexpr std::array kDistances{1, 3, 9, 64, 70, 200, 600, 1100};
  for (int move = 0; move < 1500; ++move) {
    const int length = toy.sequence.length(), distance = kDistances[toy.below(kDistances.size())];
    const int choice = toy.below(20);
    if (choice < 5 || length > kContext - 1200) {
      const int kept = std::max(length - distance, 0), promised = toy.sequence.resumable(kept);
      toy.sequence.rewind(kept);
      if (choice < 2) toy.sequence.set_fork(kept);
      expect(toy.sequence.computed() == promised, "a rewind keeps other than it promised");
    } else if (choice < 11) {
      toy.append(distance);
    } else if (choice < 16) {
      for (int i = 0; i < std::min(distance, 60); ++i) toy.cycle();
    } else if (choice < 17) {
      try {
        toy.cycle(true);
      } catch (const Failure&) {
        toy.audit();
      }
    } else {
      toy.audit();
    }
  }
  toy.sequence.reset();
  expect(toy.sequence.target_bytes() + toy.sequence.draft_bytes() == 0, "a reset keeps memory");
}

void check_checkpoints(Toy toy) {
  std::vector<int> prompts;
  for (int turn = 0; turn < 3; ++turn) {
    toy.append(100);
    prompts.push_back(toy.sequence.length());
    while (toy.sequence.length() < prompts.back() + 800) toy.cycle();
  }
  for (int turn = 2; turn >= 0; --turn) {
    toy.sequence.rewind(prompts[turn] - 2);
    expect(toy.sequence.computed() == (turn > 0 ? prompts[turn] - kPromptTail : 0), "turn ", turn,
           " resumes at ", toy.sequence.computed());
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
    passed(layout->tracks.size(), " tracks and ", layout->recurrences.size(), " recurrences");
  }
}

}  // namespace draftline::smoke
