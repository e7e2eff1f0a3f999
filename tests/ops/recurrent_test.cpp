// Tests the Gated DeltaNet ops.
#include <algorithm>
#include <cmath>

#include "checks.h"
#include "ops/recurrent.h"

namespace draftline::test {
namespace {

constexpr int kLength = 70;  // of each sequence
constexpr int kSequences = 3;
constexpr float kEpsilon = 1e-5F;

struct Shape {
  int key_heads, value_heads, size, width;
  bool fused;
  bool grouped = false;
};

// Few enough bits that every back end's matmuls are exact, which leaves the layer's own error.
Floats coarse(Random& random, size_t count, float deviation, float unit) {
  Floats values = random.normals(count, deviation);
  for (float& value : values) value = std::round(value / unit) * unit;
  return values;
}

struct Layer {
  Layer(const Shape& layer_shape, Random random)
      : shape(layer_shape),
        keys(shape.key_heads * shape.size),
        values(shape.value_heads * shape.size),
        outputs(2 * (keys + values + shape.value_heads)),
        weights(coarse(random, outputs * shape.width, 1 / std::sqrt(shape.width), 0x1p-8F)),
        convolution(random.normals((2 * keys + values) * 4, 0.5F)),
        bias(random.normals(shape.value_heads)),
        norm(random.normals(shape.size, 0.3F, 1)),
        input(coarse(random, kSequences * kLength * shape.width, 1, 0x1p-4F)) {
    // From a memory of hundreds of rows to one of none.
    for (int head = 0; head < shape.value_heads; ++head)
      rate.push_back(-0.004F * std::pow(7, head));
  }

  Shape shape;
  int keys, values, outputs;
  Floats weights, convolution, rate, bias, norm;
  Floats input;  // [sequence][position][width]
};

using Doubles = std::vector<double>;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double squares(const Doubles& x) {
  double sum = 0;
  for (const double value : x) sum += value * value;
  return sum;
}

// The first sequence's outputs, straight from the definition.
Estimates reference(const TestDevice& device, const Layer& layer) {
  const int heads = layer.shape.value_heads, size = layer.shape.size;
  const Estimates projected =
      matmul_reference(device, Matrix(layer.outputs, layer.shape.width, layer.weights),
                       std::span(layer.input).first(kLength * layer.shape.width), Input::Dense);
  std::vector<Doubles> matrices(heads, Doubles(size * size));
  Estimates out;
  for (int p = 0; p < kLength; ++p) {
    const auto at = [&](int position, int column) {
      return position < 0 ? 0 : projected[position * layer.outputs + column].value;
    };
    const auto convolved = [&](int first, bool unit) {
      Doubles y(size);
      for (int i = 0; i < size; ++i) {
        for (int tap = 0; tap < 4; ++tap) {
          y[i] += layer.convolution[(first + i) * 4 + tap] * at(p - 3 + tap, first + i);
        }
        y[i] *= logistic(y[i]);
      }
      const double length = unit ? std::sqrt(squares(y) + 1e-6) : 1;
      for (double& value : y) value /= length;
      return y;
    };
    for (int h = 0; h < heads; ++h) {
      const int group = heads / layer.shape.key_heads, gates = 2 * (layer.keys + layer.values);
      const bool grouped = layer.shape.grouped;
      const int key = (grouped ? h / group : h % layer.shape.key_heads) * size;
      const int b = gates + h + (grouped ? h / group * group : 0),
                a = b + (grouped ? group : heads);
      const Doubles q = convolved(key, true), k = convolved(layer.keys + key, true);
      const Doubles v = convolved(2 * layer.keys + h * size, false);
      const double decay = std::exp(layer.rate[h] * std::log1p(std::exp(at(p, a) + layer.bias[h])));
      Doubles o(size);
      for (int j = 0; j < size; ++j) {
        double* column = &matrices[h][j * size];
        double recalled = 0;
        for (int i = 0; i < size; ++i) recalled += (column[i] *= decay) * k[i];
        const double delta = logistic(at(p, b)) * (v[j] - recalled);
        for (int i = 0; i < size; ++i) o[j] += (column[i] += k[i] * delta) * q[i] / std::sqrt(size);
      }
      const double scale = 1 / std::sqrt(squares(o) / size + kEpsilon);
      for (int j = 0; j < size; ++j) {
        const double z = at(p, 2 * layer.keys + layer.values + h * size + j);
        out.push_back({o[j] * scale * layer.norm[j] * z * logistic(z), 2e-4});
      }
    }
  }
  return out;
}

// A sequence's part in a pass: `rows` rows, of which those from `kept` on are wrong drafts.
struct Move {
  int sequence, rows, kept;
  int undo;  // how far before its end the state is stored, at most
};

// The layer on a back end, with state for each sequence. That starts out as NaN, and lies behind
// another layer's.
class Runner {
 public:
  Runner(Backend& backend, const Layer& layer, int log_rows)
      : backend_(backend),
        layer_(layer),
        slots_(log_rows + 3),
        convolution_(to_device(backend, layer.convolution)),
        rate_(to_device(backend, layer.rate)),
        bias_(to_device(backend, layer.bias)),
        norm_(to_device(backend, layer.norm)),
        slices_(backend, kSequences),
        in_(backend, layer.shape.width),
        out_(backend, layer.values) {
    const auto [key_heads, heads, size, width, fused, grouped] = layer.shape;
    net_ = {key_heads,           heads,        size,         {},
            convolution_.data(), rate_.data(), bias_.data(), {norm_.data(), kEpsilon}};
    net_.grouped = grouped;
    const int channels = 2 * layer.keys + layer.values;
    auto first = layer.weights.begin();
    Linear* projection = net_.projections;
    for (const int outputs : fused ? std::vector{channels + layer.values, 0, 2 * heads}
                                   : std::vector{channels, layer.values, heads, heads}) {
      if (outputs > 0) {
        weights_.push_back(Matrix(outputs, width, {first, first + outputs * width}).load(backend));
        projection->weight = weights_.back().get();
      }
      first += outputs * width;
      ++projection;
    }
    recurrent_layout_ = net_.recurrent_layout();
    recurrent_layout_.state_offset = 48;
    recurrent_layout_.input_offset = 32;
    for (Own& own : sequences_) {
      own.state = to_device(backend, Floats(state_floats(), NAN));
      own.log = to_device(backend, Floats(slots_ * slot_bytes() / sizeof(float), NAN));
    }
  }

  int length(int sequence) const { return sequences_[sequence].length; }
  const Floats& outputs(int sequence) const { return sequences_[sequence].outputs; }

  void run(const std::vector<Move>& moves) {
    const int width = layer_.shape.width;
    std::vector<SequenceSlice> slices;
    Floats input;
    int rows = 0;
    for (const Move& move : moves) {
      const int position = length(move.sequence);
      slices.push_back({nullptr, rows, move.rows, position,
                        state_view(move.sequence, position + move.rows - move.undo)});
      const float* right = &layer_.input[(move.sequence * kLength + position) * width];
      input.insert(input.end(), right, right + move.kept * width);
      input.insert(input.end(), layer_.input.begin(),
                   layer_.input.begin() + (move.rows - move.kept) * width);
      // A rejected draft leaves no trace, even if it is not a number.
      if (move.kept < move.rows && position % 2 == 1)
        input[(rows + move.kept) * width] = kPoisons[position % 3];
      rows += move.rows;
    }
    const Activations& in = in_.write(input.data(), rows);
    backend_.recurrent().delta_net(in, net_, recurrent_layout_, batch(slices, rows), *out_);
    const Floats out = out_.read(rows);
    for (size_t i = 0; i < moves.size(); ++i) {
      Own& own = sequences_[moves[i].sequence];
      const auto first = out.begin() + slices[i].first_row * layer_.values;
      own.outputs.insert(own.outputs.end(), first, first + moves[i].kept * layer_.values);
      own.length += moves[i].kept;
    }
  }

  // The matrices after all of a sequence's rows.
  Floats replay_log(int sequence) {
    const int end = length(sequence);
    backend_.recurrent().replay_log(net_, recurrent_layout_,
                                    batch({{nullptr, 0, 0, end, state_view(sequence, end)}}, 0));
    const Floats state = to_host(backend_, sequences_[sequence].state, state_floats());
    const auto matrices = state.begin() + recurrent_layout_.state_offset / sizeof(float);
    expect(std::all_of(state.begin(), matrices, [](float x) { return std::isnan(x); }),
           "another layer's state was written");
    return {matrices, state.end()};
  }

 private:
  struct Own {
    Buffer<float> state, log;
    int state_position = 0, length = 0;
    Floats outputs;
  };

  size_t state_floats() const {
    return (recurrent_layout_.state_offset + recurrent_layout_.state_bytes) / sizeof(float);
  }
  size_t slot_bytes() const {
    return recurrent_layout_.input_offset + recurrent_layout_.input_bytes;
  }

  RecurrentView state_view(int sequence, int to) {
    Own& own = sequences_[sequence];
    const int from = own.state_position;
    own.state_position = std::max(from, to);
    return {reinterpret_cast<std::byte*>(own.state.data()),
            reinterpret_cast<std::byte*>(own.log.data()),
            slot_bytes(),
            slots_,
            from,
            own.state_position};
  }

  ForwardBatch batch(const std::vector<SequenceSlice>& slices, int rows) {
    backend_.upload(slices_.data(), slices.data(), std::span(slices).size_bytes());
    return {rows, static_cast<int>(slices.size()), rows, nullptr, slices_.data()};
  }

  Backend& backend_;
  const Layer& layer_;
  int slots_;
  std::vector<std::unique_ptr<Weight>> weights_;
  Buffer<float> convolution_, rate_, bias_, norm_;
  DeltaNet net_;
  RecurrentLayout recurrent_layout_;
  Own sequences_[kSequences];
  Buffer<SequenceSlice> slices_;
  TestActivations in_, out_;
};

// Each sequence in one pass, without the log.
Runner run_whole(Backend& backend, const Layer& layer) {
  Runner whole(backend, layer, 0);
  for (int s = 0; s < kSequences; ++s) whole.run({{s, kLength, kLength, 0}});
  return whole;
}

void test_reference(const TestDevice& device, const Shape& shape) {
  const Layer layer(shape, Random(1));
  expect_near("output", run_whole(device.backend(), layer).outputs(0), reference(device, layer),
              layer.values, 2 * device.epsilon());
}

// A poisoned row reaches the later rows of its own sequence, and no others.
void test_poison(const TestDevice& device, const Shape& shape) {
  constexpr int kPoisoned = kLength + 30;
  const auto run = [&](const Layer& layer) {
    Runner runner(device.backend(), layer, 0);
    runner.run({{0, kLength, kLength, 0}, {1, kLength, kLength, 0}, {2, kLength, kLength, 0}});
    return side_by_side({runner.outputs(0), runner.outputs(1), runner.outputs(2)}, 1);
  };
  Layer layer(shape, Random(4));
  const Floats clean = run(layer);
  for (const float poison : kPoisons) {
    layer.input[kPoisoned * shape.width + 7] = poison;
    expect_poison_in(concat(poison), run(layer), clean, kSequences * kLength,
                     [](int row) { return row >= kPoisoned && row < 2 * kLength; });
  }
}

// Passes of up to `log_rows` rows are verified, and keep any number. Longer ones are prompts.
void test_passes(const TestDevice& device, const Shape& shape, int log_rows, int longest) {
  const Layer layer(shape, Random(2));
  Runner whole = run_whole(device.backend(), layer);
  Random random(3);
  for (const auto& backend : device.backends) {
    Runner runner(*backend, layer, log_rows);
    for (int first = 0; first < kSequences;) {
      std::vector<Move> moves;
      for (int s = kSequences - 1; s >= first; --s) {
        const int rows = std::min(1 + random.below(longest), kLength - runner.length(s));
        if (rows == 0) continue;
        const bool prompt = rows > log_rows || random.below(4) == 0;
        moves.push_back(prompt ? Move{s, rows, rows, random.below(log_rows + 1)}
                               : Move{s, rows, random.below(rows + 1), rows});
      }
      runner.run(moves);
      for (const auto [s, rows, kept, undo] : moves) {
        const Floats& got = runner.outputs(s);
        expect_same_bits(concat("sequence ", s, " after keeping ", kept, " of ", rows, " rows, ",
                                undo, " of them logged, on ", backend->description()),
                         got, std::span(whole.outputs(s)).first(got.size()), layer.values);
      }
      while (first < kSequences && runner.length(first) == kLength) ++first;
    }
    for (int s = 0; s < kSequences; ++s) {
      expect_same_bits("replayed state", runner.replay_log(s), whole.replay_log(s),
                       shape.size * shape.size);
    }
    if (device.brief) break;
  }
}

}  // namespace

// On CUDA, the wider inputs make the matmuls use split-K.
void add_recurrent_cases(Cases& cases) {
  cases.push_back({"delta_net/grouped",
                   [](const TestDevice& d) { test_reference(d, {2, 6, 32, 96, true, true}); }});
  for (const Shape shape :
       {Shape{2, 6, 32, 96, false}, {1, 3, 64, 544, true}, {2, 4, 128, 288, false}}) {
    const std::string name = concat("delta_net/", shape.size);
    cases.push_back({name + "/reference", [=](const TestDevice& d) { test_reference(d, shape); }});
    cases.push_back({"poison/" + name, [=](const TestDevice& d) { test_poison(d, shape); }});
    for (const auto& [log_rows, longest] : {std::pair{1, 1}, {8, 12}, {16, 16}, {32, 45}}) {
      cases.push_back({concat(name, "/log of ", log_rows),
                       [shape, rows = log_rows, most = longest](const TestDevice& d) {
                         test_passes(d, shape, rows, most);
                       }});
    }
  }
}

}  // namespace draftline::test
