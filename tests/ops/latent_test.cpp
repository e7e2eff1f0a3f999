// LatentOps. Each stage's reference starts from what the stage before it gave.
#include "ops/latent.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "aux_caches.h"
#include "checks.h"

namespace draftline::test {
namespace {

constexpr float kEpsilon = 0.05F;
const Floats kFrequencies{1, 0.41F, 0.13F, 0.037F, 0.011F, 0.003F, 0.0007F};

// Rotates each `size` values of one row.
void rotate(std::span<Estimate> x, int size, int position) {
  for (size_t end = size; end <= x.size(); end += size) {
    Estimate* pair = &x[end - 2 * kFrequencies.size()];
    for (const float frequency : kFrequencies) {
      const double angle = static_cast<float>(position) * frequency;
      const double a = pair[0].value, b = pair[1].value;
      const double bound = pair[0].bound + pair[1].bound + 1e-6 * (std::abs(a) + std::abs(b));
      *pair++ = {a * std::cos(angle) - b * std::sin(angle), bound};
      *pair++ = {a * std::sin(angle) + b * std::cos(angle), bound};
    }
  }
}

void rotate_rows(Estimates& x, int size, std::span<const Place> places, int sign = 1) {
  const size_t width = x.size() / places.size();
  for (size_t row = 0; row < places.size(); ++row) {
    rotate(std::span(x).subspan(row * width, width), size, sign * places[row].position);
  }
}

Floats rounded_to_fp16(Floats values) {
  for (float& value : values) value = half_to_float(float_to_half(value));
  return values;
}

void write_fp16(const float* values, int count, std::byte* row) {
  std::transform(values, values + count, reinterpret_cast<uint16_t*>(row), float_to_half);
}

void append_fp16(const std::byte* row, int count, Floats& values) {
  const auto* first = reinterpret_cast<const uint16_t*>(row);
  std::transform(first, first + count, std::back_inserter(values), half_to_float);
}

std::vector<Place> joined(std::initializer_list<std::vector<Place>> lists) {
  std::vector<Place> places;
  for (const auto& list : lists) places.insert(places.end(), list.begin(), list.end());
  return places;
}

std::vector<Place> run_of(int sequence, int position, int count) {
  std::vector<Place> places(count);
  for (Place& place : places) place = {sequence, position++};
  return places;
}

struct ProjectShape {
  int size, heads, rank, ratio, index_heads, index_size, positions;
};

// A block's slots are the `ratio` rows up to `row`, and with overlap the ones before them.
Estimates pooled(const Floats& compressor_state, int stride, int row, int position, int column,
                 int size, int ratio, const Floats& norm) {
  const bool overlap = ratio == 4;
  const int width = overlap ? 2 * size : size;
  Estimates result;
  for (int channel = 0; channel < size; ++channel) {
    double sum = 0, total = 0;
    for (int back = 0; back < (overlap ? 2 * ratio : ratio) && back <= position; ++back) {
      const float* slot = &compressor_state[(row - back) * stride + column +
                                            (overlap && back < ratio ? size : 0) + channel];
      sum += std::exp(double{slot[width]}) * slot[0];
      total += std::exp(double{slot[width]});
    }
    result.push_back({sum / total, 1e-5});
  }
  rms_norm(result, norm, kEpsilon);
  rotate(result, size, position + 1 - ratio);
  return result;
}

void test_project(const TestDevice& device, const ProjectShape& shape) {
  constexpr int kWidth = 288;
  const int size = shape.size, rank = shape.rank, ratio = shape.ratio;
  const int index_heads = shape.index_heads, index_size = shape.index_size;
  const int q_width = shape.heads * size, index_width = index_heads * index_size;
  const int own_width = ratio == 0 ? 0 : ratio == 4 ? 4 * size : 2 * size;
  const int compressor_state_width = own_width + 4 * index_size,
            extra = compressor_state_width + index_heads;
  const std::vector<Place> places = joined({run_of(1, 0, 9), run_of(0, 0, shape.positions)});
  const int rows = static_cast<int>(places.size());

  Random random(1);
  const Matrix latent(DType::F32, size, kWidth, random), down(DType::F16, rank, kWidth, random);
  const Matrix up(DType::F16, q_width, rank, random);
  const Matrix compressing(DType::F16, std::max(extra, 1), kWidth, random);
  const Matrix index_up(DType::F16, std::max(index_width, 1), rank, random);
  const Floats input = random.normals(rows * kWidth),
               bias = random.normals(ratio * compressor_state_width);
  const auto norm = [&](int count) { return random.normals(count, 0.2F, 1); };
  const Floats latent_norm = norm(size), query_norm = norm(rank);
  const Floats own_norm = norm(size), index_norm = norm(index_size);

  const Floats got = expect_invariant(device, rows, [&](Backend& backend) -> RowOp {
    struct State {
      std::vector<std::unique_ptr<Weight>> weights;
      std::vector<Buffer<float>> floats;
      TestActivations in, low_rank, heads, index_heads;
      LatentLayer layer;
      std::unique_ptr<AuxCaches> aux_caches;
    };
    const std::shared_ptr<State> s(new State{{},
                                             {},
                                             TestActivations(backend, kWidth),
                                             TestActivations(backend, rank),
                                             TestActivations(backend, q_width),
                                             TestActivations(backend, std::max(index_width, 32))});
    const auto load = [&](const Matrix& matrix, bool used = true) {
      return used ? s->weights.emplace_back(matrix.load(backend)).get() : nullptr;
    };
    const auto put = [&](const Floats& values) {
      return s->floats.emplace_back(to_device(backend, values)).data();
    };
    LatentLayer& layer =
        s->layer = {.heads = shape.heads,
                    .rope = {put(kFrequencies), static_cast<int>(kFrequencies.size())},
                    .window = {2 * size},
                    .latent = load(latent),
                    .latent_norm = {put(latent_norm), kEpsilon},
                    .query_down = load(down),
                    .query_norm = {put(query_norm), kEpsilon},
                    .query_up = load(up),
                    .compressing = load(compressing, ratio > 0),
                    .position_bias = put(bias),
                    .compressor_state = {4 * compressor_state_width}};
    if (ratio > 0) layer.compressor = {{2 * size, ratio}, {put(own_norm), kEpsilon}, 0, ratio == 4};
    if (index_heads > 0) {
      layer.indexer = {.heads = index_heads,
                       .query_up = load(index_up),
                       .keys = {{2 * index_size, 4}, {put(index_norm), kEpsilon}, own_width, true}};
    }
    const std::vector aux_caches{&layer.window, &layer.compressor_state, &layer.compressor.rows,
                                 &layer.indexer.keys.rows};
    s->aux_caches = std::make_unique<AuxCaches>(backend, aux_caches, 2, shape.positions);
    put(Floats(rows * index_heads + 1));
    const LatentQueries q{&*s->low_rank, &*s->heads, &*s->index_heads, s->floats.back().data()};

    auto op = [&, s, aux_caches, q](int first, int count) {
      const std::span part = std::span(places).subspan(first, count);
      const auto written = [&](const AuxCache* aux_cache, Place place) {
        const bool due = (place.position + 1) % aux_cache->ratio == 0;
        return due ? s->aux_caches->row(*aux_cache, place.sequence,
                                        place.position / aux_cache->ratio)
                   : nullptr;
      };
      for (const Place place : part) {
        for (const AuxCache* aux_cache : aux_caches) {
          if (std::byte* row = written(aux_cache, place))
            std::fill_n(row, aux_cache->row_bytes, AuxCaches::kJunk);
        }
      }
      s->aux_caches->upload();
      backend.latent().project(s->in.write(&input[first * kWidth], count), s->layer,
                               s->aux_caches->batch(part), q);
      s->aux_caches->download();
      Floats kept;
      for (const Place place : part) {
        for (const AuxCache* aux_cache : aux_caches) {
          const std::byte* row = written(aux_cache, place);
          if (aux_cache == aux_caches[1]) {
            const auto* values = reinterpret_cast<const float*>(row);
            kept.insert(kept.end(), values, values + compressor_state_width);
          } else if (row) {
            append_fp16(row, aux_cache->row_bytes / 2, kept);
          } else {
            kept.resize(kept.size() + aux_cache->row_bytes / 2);
          }
        }
      }
      return side_by_side({kept, s->low_rank.read(count), s->heads.read(count),
                           index_heads > 0 ? s->index_heads.read(count) : Floats(),
                           to_host(backend, s->floats.back(), count * index_heads)},
                          count);
    };
    op(0, rows);  // so that any rows find their compressor state
    return op;
  });

  int column = 0;
  const auto take = [&](int count) {
    column += count;
    return count > 0 ? columns(got, static_cast<int>(got.size()) / rows, column - count, count)
                     : Floats();
  };
  const Floats window = take(size), compressor_state = take(compressor_state_width);
  const Floats compressed = take(ratio > 0 ? size : 0), keys = take(index_size);
  const Floats low_rank = take(rank), queries = take(q_width), index_queries = take(index_width);
  const Floats weights = take(index_heads);

  Estimates wanted = matmul_reference(device, latent, input, Input::Dense);
  rms_norm(wanted, latent_norm, kEpsilon);
  rotate_rows(wanted, size, places);
  expect_near("window", window, wanted, size, 0x1p-11);

  wanted = matmul_reference(device, down, input, Input::Dense);
  rms_norm(wanted, query_norm, kEpsilon);
  expect_near("low-rank query", low_rank, wanted, rank, device.epsilon());

  wanted = matmul_reference(device, up, low_rank, Input::Dense);
  rms_norm(wanted, Floats(size, 1), kEpsilon);
  rotate_rows(wanted, size, places);
  expect_near("queries", queries, wanted, q_width, device.epsilon());
  if (ratio == 0) return;

  wanted = matmul_reference(device, compressing, input, Input::Dense);
  for (int i = 0; i < rows * extra; ++i) {
    if (i % extra >= compressor_state_width) continue;
    wanted[i].value +=
        bias[places[i / extra].position % ratio * compressor_state_width + i % extra];
  }
  expect_near("compressor state, then index weights",
              side_by_side({compressor_state, weights}, rows), wanted, extra, 0x1p-23);

  const auto check_blocks = [&](const char* what, const Floats& blocks, int first,
                                const Floats& own) {
    const int width = static_cast<int>(own.size());
    Estimates all;
    for (int row = 0; row < rows; ++row) {
      const int position = places[row].position;
      const Estimates block = (position + 1) % ratio == 0
                                  ? pooled(compressor_state, compressor_state_width, row, position,
                                           first, width, ratio, own)
                                  : Estimates(width);
      all.insert(all.end(), block.begin(), block.end());
    }
    expect_near(what, blocks, all, width, 0x1p-11);
  };
  check_blocks("compressed rows", compressed, 0, own_norm);
  if (index_heads == 0) return;
  check_blocks("index keys", keys, own_width, index_norm);
  wanted = matmul_reference(device, index_up, low_rank, Input::Dense);
  rotate_rows(wanted, index_size, places);
  expect_near("index queries", index_queries, wanted, index_width, device.epsilon());
}

// Small integers make every score exact on every device, and many of them equal.
void test_choose(const TestDevice& device, int heads, int size, int top_k, int most_keys,
                 int long_run) {
  const std::vector<Place> places = joined(
      {run_of(0, 4 * top_k + 1, long_run), run_of(1, 4 * most_keys - 3, 3), run_of(1, 0, 1)});
  const int rows = static_cast<int>(places.size()), width = heads * size;
  Random random(1);
  const auto integers = [&](int count, int one_in) {
    Floats values(count);
    for (float& value : values) value = random.below(one_in) ? 0 : random.below(5) - 2;
    return values;
  };
  const Floats keys = integers(2 * most_keys * size, 2), queries = integers(rows * width, size / 4);
  const Floats weights = integers(rows * heads, 1);

  const Floats got = expect_invariant(device, rows, [&](Backend& backend) -> RowOp {
    struct State {
      TestActivations queries;
      Buffer<float> weights;
      Buffer<int32_t> chosen;
      Indexer indexer;
      AuxCaches aux_caches;
      State(Backend& backend, const Indexer& shape, int width, int rows)
          : queries(backend, width),
            weights(backend, rows * shape.heads),
            chosen(backend, rows * shape.top_k),
            indexer(shape),
            aux_caches(backend, {&indexer.keys.rows}, 2, 4 * shape.most_keys) {}
    };
    const auto s = std::make_shared<State>(
        backend, Indexer{heads, top_k, most_keys, nullptr, {{2 * size, 4}}}, width, rows);
    for (int i = 0; i < 2 * most_keys; ++i) {
      write_fp16(&keys[i * size], size,
                 s->aux_caches.row(s->indexer.keys.rows, i / most_keys, i % most_keys));
    }
    s->aux_caches.upload();
    return [&, s](int first, int count) {
      const std::vector<int32_t> unset(count * top_k, -1);
      backend.upload(s->chosen.data(), unset.data(), std::span(unset).size_bytes());
      backend.upload(s->weights.data(), &weights[first * heads], sizeof(float) * count * heads);
      backend.latent().select_top_k(
          s->indexer, s->aux_caches.batch(std::span(places).subspan(first, count)),
          {.index_heads = &s->queries.write(&queries[first * width], count),
           .index_weights = s->weights.data(),
           .chosen = s->chosen.data()});
      const std::vector<int32_t> chosen = to_host(backend, s->chosen, unset.size());
      return Floats(chosen.begin(), chosen.end());
    };
  });

  Floats wanted;
  for (int row = 0; row < rows; ++row) {
    std::vector<double> scores((places[row].position + 1) / 4);
    for (int n = 0; n < std::ssize(scores); ++n) {
      const float* key = &keys[(places[row].sequence * most_keys + n) * size];
      for (int h = 0; h < heads; ++h) {
        const double dot =
            std::inner_product(key, key + size, &queries[row * width + h * size], 0.0);
        scores[n] += weights[row * heads + h] * std::max(dot, 0.0);
      }
    }
    std::vector<int> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return scores[a] > scores[b]; });
    if (std::ssize(order) <= top_k) order.clear();
    order.resize(top_k, -1);
    std::ranges::sort(order);
    wanted.insert(wanted.end(), order.begin(), order.end());
  }
  expect_same_bits("chosen", got, wanted, top_k);
}

struct AttendShape {
  const char* name;
  int size, heads, window, ratio, top_k;
  int far;       // the position of one short run of rows
  int long_run;  // from position 0
  int block;     // if set, rows come in blocks of this many that see one another
};

void test_attend(const TestDevice& device, const AttendShape& shape) {
  const int size = shape.size, heads = shape.heads, width = heads * size, top_k = shape.top_k;
  const int unit = std::max(shape.block, 1), positions = shape.far + 5;
  const std::vector<Place> places =
      joined({run_of(0, 0, shape.long_run), run_of(1, shape.far, 5), run_of(0, 126, 5)});
  const int rows = static_cast<int>(places.size());
  const int blocks = shape.ratio > 0 ? positions / shape.ratio : 0;
  const auto visible = [&](int row) {
    return shape.ratio > 0 ? (places[row].position + 1) / shape.ratio : 0;
  };
  Random random(1);
  const Floats recent = rounded_to_fp16(random.normals(2 * positions * size));
  const Floats compressed = rounded_to_fp16(random.normals(2 * blocks * size));
  const Floats queries = rounded_to_fp16(random.normals(rows * width, 2));
  const Floats sinks = random.normals(heads, 3, 3);
  std::vector<int32_t> chosen;
  for (int row = 0; row < rows; ++row) {
    for (int n = 0, left = top_k; left > 0; ++n) {
      if (visible(row) <= top_k || random.below(visible(row) - n) < left) {
        chosen.push_back(visible(row) > top_k ? n : -1);
        --left;
      }
    }
  }

  // A wide result is read through a matrix that picks some of every head's columns.
  const int stride = ceil_div(width, 384), picks = width / stride;
  const auto picked = [&](int i) { return i * stride + i % stride; };
  Floats ones(picks * width);
  for (int i = 0; i < picks; ++i) ones[i * width + picked(i)] = 1;
  const Matrix picker(picks, width, ones);

  const Floats got = expect_invariant(device, rows / unit, [&](Backend& backend) -> RowOp {
    struct State {
      Buffer<float> frequencies, sinks;
      Buffer<int32_t> chosen;
      TestActivations queries, out;
      std::unique_ptr<Weight> picker;
      Buffer<float> picked;
      LatentLayer layer;
      std::unique_ptr<AuxCaches> aux_caches;
    };
    const std::shared_ptr<State> s(new State{
        to_device(backend, kFrequencies), to_device(backend, sinks), to_device(backend, chosen),
        TestActivations(backend, width), TestActivations(backend, width), picker.load(backend),
        Buffer<float>(backend, rows * picks)});
    LatentLayer& layer =
        s->layer = {.heads = heads,
                    .rope = {s->frequencies.data(), static_cast<int>(kFrequencies.size())},
                    .sinks = s->sinks.data(),
                    .window = {2 * size, 1, shape.window},
                    .causal = shape.block == 0};
    if (shape.ratio > 0) layer.compressor.rows = {2 * size, shape.ratio};
    if (top_k > 0) layer.indexer = {.heads = 4, .top_k = top_k, .keys = layer.compressor};
    s->aux_caches = std::make_unique<AuxCaches>(
        backend, std::vector{&layer.window, &layer.compressor.rows}, 2, positions);
    for (int i = 0; i < 2 * positions; ++i) {
      write_fp16(&recent[i * size], size,
                 s->aux_caches->row(layer.window, i / positions, i % positions));
    }
    for (int i = 0; i < 2 * blocks; ++i) {
      write_fp16(&compressed[i * size], size,
                 s->aux_caches->row(layer.compressor.rows, i / blocks, i % blocks));
    }
    s->aux_caches->upload();
    return [&, s](int first, int count) {
      first *= unit, count *= unit;
      backend.latent().attend(s->layer,
                              s->aux_caches->batch(std::span(places).subspan(first, count)),
                              {.heads = &s->queries.write(&queries[first * width], count),
                               .chosen = s->chosen.data() + first * top_k},
                              *s->out);
      backend.project_logits(*s->out, *s->picker, count, 1, 0, s->picked.data());
      return to_host(backend, s->picked, count * picks);
    };
  });

  Estimates wanted(rows * width);
  for (int row = 0; row < rows; ++row) {
    const int sequence = places[row].sequence, viewer = places[row / unit * unit].position;
    std::vector<const float*> keys;
    for (int p = std::max(viewer - shape.window + 1, 0); p < viewer + unit; ++p) {
      keys.push_back(&recent[(sequence * positions + p) * size]);
    }
    const bool all = top_k == 0 || visible(row) <= top_k;
    for (int i = 0; i < (all ? visible(row) : top_k); ++i) {
      keys.push_back(&compressed[(sequence * blocks + (all ? i : chosen[row * top_k + i])) * size]);
    }
    for (int head = 0; head < heads; ++head) {
      const std::span out = std::span(wanted).subspan(row * width + head * size, size);
      const float* query = &queries[row * width + head * size];
      double total = std::exp(double{sinks[head]});
      for (const float* key : keys) {
        const double weight =
            std::exp(std::inner_product(key, key + size, query, 0.0) / std::sqrt(size));
        total += weight;
        for (int d = 0; d < size; ++d) {
          out[d].value += weight * key[d];
          out[d].bound += weight * std::abs(key[d]) * (2 * device.epsilon() + 2e-5);
        }
      }
      for (Estimate& each : out) each = {each.value / total, each.bound / total};
    }
  }
  rotate_rows(wanted, size, places, -1);
  Estimates some;
  for (int i = 0; i < rows * picks; ++i)
    some.push_back(wanted[i / picks * width + picked(i % picks)]);
  expect_near(concat("one column in ", stride), got, some, picks, device.epsilon());
}

// project, select_top_k and attend together, over two sequences.
void test_poison(const TestDevice& device) {
  constexpr int kSize = 32, kHeads = 2, kIndexHeads = 4, kTopK = 3, kLength = 40,
                kRows = 2 * kLength;
  constexpr int kStateWidth = 8 * kSize, kPoisoned = 21;
  Backend& backend = device.backend();
  Random random(1);
  std::vector<std::unique_ptr<Weight>> weights;
  const auto matrix = [&](int outputs) {
    return weights.emplace_back(Matrix(DType::F16, outputs, kSize, random).load(backend)).get();
  };
  const auto frequencies = to_device(backend, kFrequencies),
             ones = to_device(backend, Floats(kSize, 1)),
             huge = to_device(backend, Floats(kSize, 1e6F));
  const Buffer<float> zeros(backend, 4 * kStateWidth), index_weights(backend, kRows * kIndexHeads);
  const Buffer<int32_t> chosen(backend, kRows * kTopK);
  const RmsNorm norm{ones.data(), kEpsilon};
  const LatentLayer sound{.heads = kHeads,
                          .rope = {frequencies.data(), static_cast<int>(kFrequencies.size())},
                          .sinks = zeros.data(),
                          .window = {2 * kSize, 1, 8},
                          .latent = matrix(kSize),
                          .latent_norm = norm,
                          .query_down = matrix(kSize),
                          .query_norm = norm,
                          .query_up = matrix(kHeads * kSize),
                          .compressing = matrix(kStateWidth + kIndexHeads),
                          .position_bias = zeros.data(),
                          .compressor_state = {4 * kStateWidth},
                          .compressor = {{2 * kSize, 4}, norm, 0, true},
                          .indexer = {kIndexHeads,
                                      kTopK,
                                      kLength,
                                      matrix(kIndexHeads * kSize),
                                      {{2 * kSize, 4}, norm, 4 * kSize, true}}};

  const auto run = [&](LatentLayer layer, const Floats& input) {
    AuxCaches caches(
        backend,
        {&layer.window, &layer.compressor_state, &layer.compressor.rows, &layer.indexer.keys.rows},
        2, kLength);
    TestActivations in(backend, kSize), low_rank(backend, kSize), heads(backend, kHeads * kSize);
    TestActivations index_heads(backend, kIndexHeads * kSize), out(backend, kHeads * kSize);
    const LatentQueries q{&*low_rank, &*heads, &*index_heads, index_weights.data(), chosen.data()};
    const ForwardBatch batch = caches.batch(places_from({0, 0}, kLength));
    backend.latent().project(in.write(input.data(), kRows), layer, batch, q);
    backend.latent().select_top_k(layer.indexer, batch, q);
    backend.latent().attend(layer, batch, q, *out);
    return out.read(kRows);
  };
  Floats input = random.normals(kRows * kSize);
  const Floats clean = run(sound, input);

  LatentLayer layer = sound;
  layer.latent_norm.weight = huge.data();
  expect_poison_in("window rows past fp16", run(layer, input), clean, kRows,
                   [](int) { return true; });
  layer = sound;
  layer.compressor.norm.weight = huge.data();
  expect_poison_in("compressed rows past fp16", run(layer, input), clean, kRows,
                   [](int row) { return row % kLength >= 3; });
  layer = sound;
  layer.indexer.keys.norm.weight = huge.data();
  expect_poison_in("index keys past fp16", run(layer, input), clean, kRows,
                   [&](int row) { return sound.indexer.excludes(row % kLength); });
  for (const float poison : kPoisons) {
    input[kPoisoned * kSize] = poison;
    expect_poison_in(concat("an input of ", poison), run(sound, input), clean, kRows,
                     [](int row) { return row >= kPoisoned && row < kLength; });
  }
}

void test_groups(const TestDevice& device, DType type, int groups, int inputs, int outputs) {
  constexpr int kRows = 35;
  Random random(1);
  const Matrix matrix(type, groups * outputs, inputs, random);
  const Floats input = random.normals(kRows * groups * inputs);
  const Floats got = expect_invariant(device, kRows, [&](Backend& backend) -> RowOp {
    struct State {
      std::unique_ptr<Weight> weight;
      TestActivations in, out;
    };
    const Tensor tensor{"groups", type, {inputs, groups * outputs, 1, 1}, 2, matrix.bytes};
    const std::shared_ptr<State> s(new State{backend.latent().load_groups(tensor, groups),
                                             TestActivations(backend, groups * inputs),
                                             TestActivations(backend, groups * outputs)});
    return [&, s](int first, int count) {
      backend.latent().project_groups(s->in.write(&input[first * groups * inputs], count),
                                      *s->weight, groups, count, *s->out);
      return s->out.read(count);
    };
  });
  // Every group of inputs meets every group of outputs here, and the diagonal is kept.
  const Estimates all = matmul_reference(device, matrix, input, Input::Dense);
  Estimates wanted;
  for (int i = 0; i < kRows * groups * outputs; ++i) {
    wanted.push_back(all[i / outputs * groups * outputs + i % (groups * outputs)]);
  }
  expect_near("groups", got, wanted, groups * outputs, device.epsilon());
}

}  // namespace

void add_latent_cases(Cases& cases) {
  for (const ProjectShape shape : {ProjectShape{32, 3, 32, 0, 0, 0, 5},
                                   {64, 2, 96, 128, 0, 0, 130},
                                   {128, 3, 64, 4, 20, 32, 69},
                                   {512, 2, 544, 4, 4, 128, 9}}) {
    cases.push_back({concat("latent/project/", shape.size),
                     [=](const TestDevice& d) { test_project(d, shape); }});
  }
  cases.push_back({"poison/latent", test_poison});
  cases.push_back(
      {"latent/choose/32", [](const TestDevice& d) { test_choose(d, 12, 32, 5, 1200, 66); }});
  cases.push_back(
      {"latent/choose/128", [](const TestDevice& d) { test_choose(d, 64, 128, 512, 600, 4); }});
  for (const AttendShape shape : {AttendShape{"window", 32, 5, 48, 0, 0, 200, 60, 0},
                                  {"block", 64, 4, 129, 0, 0, 300, 5, 5},
                                  {"all", 128, 3, 128, 4, 0, 4300, 6, 0},
                                  {"sparse", 256, 2, 16, 128, 0, 380, 2, 0},
                                  {"chosen", 32, 68, 128, 4, 31, 900, 3, 0},
                                  {"flash", 512, 36, 128, 4, 512, 2100, 1, 0}}) {
    cases.push_back({concat("latent/attend/", shape.name),
                     [=](const TestDevice& d) { test_attend(d, shape); }});
  }
  cases.push_back(
      {"latent/groups/Q8_0", [](const TestDevice& d) { test_groups(d, DType::Q8_0, 8, 512, 96); }});
  cases.push_back(
      {"latent/groups/Q4_K", [](const TestDevice& d) { test_groups(d, DType::Q4_K, 3, 256, 32); }});
  cases.push_back(
      {"latent/groups/F32", [](const TestDevice& d) { test_groups(d, DType::F32, 2, 128, 64); }});
}

}  // namespace draftline::test
