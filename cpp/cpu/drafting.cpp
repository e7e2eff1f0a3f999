#include "cpu/drafting.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "cpu/matmul.h"
#include "cpu/memory.h"
#include "cpu/sampler.h"

namespace draftline::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Sums term(i) in lanes, which the compiler can keep in vectors. `count` is a multiple of 32.
template <typename Term>
float sum_of(int count, const Term& term) {
  std::array<float, kPanel> lanes{};
  for (int first = 0; first < count; first += kPanel) {
    for (int i = 0; i < kPanel; ++i) lanes[i] += term(first + i);
  }
  return std::accumulate(lanes.begin(), lanes.end(), 0.0F);
}

// out += one side's convolution of y, at one row.
void add_convolved(const Convolution& convolution, size_t side, const float* y, size_t width,
                   size_t row, size_t block, float* out) {
  const size_t taps = convolution.taps, group = convolution.group, groups = width / group;
  for (size_t tap = 0; tap < taps && tap <= row % block; ++tap) {
    const float* base = convolution.base + (side * taps + tap) * width;
    const float* deltas = convolution.deltas + ((2 * row + side) * taps + tap) * groups;
    const float* source = y + (row - tap) * width;
    for (size_t g = 0; g < groups; ++g) {
      const float delta = deltas[g];
      for (size_t c = g * group; c < (g + 1) * group; ++c) out[c] += (base[c] + delta) * source[c];
    }
  }
}

class CpuDraftOps final : public DraftOps {
 public:
  CpuDraftOps(Backend& backend, const Kernels& kernels, ThreadPool& pool)
      : backend_(backend), kernels_(kernels), pool_(pool), ranks_(pool.size()) {}

  void project_cell(const Activations& in, const Weight& weight, const RnnCell& cell,
                    const DraftStep& step, Activations* out) override {
    const float* projected = project(in, weight, step.sequences.count);
    float* values = out ? overwrite(*out) : nullptr;
    pool_.for_each_light(step.sequences.count, 16 * weight.outputs, [&](int sequence, int) {
      const int draft = step.draft(sequence);
      if (draft < 0) return;
      const float* row = projected + static_cast<size_t>(sequence) * weight.outputs;
      for (int column = 0; column < cell.width; ++column) {
        float y[3] = {};
        for (int gate = 0; gate < cell.gates(); ++gate) y[gate] = row[gate * cell.width + column];
        const float value = apply_cell(cell, step.index == 0, sequence, draft, column, y);
        if (values) values[sequence * cell.width + column] = value;
      }
    });
  }

  void sample_draft_step(const DraftStepLogits& logits, const DraftStep& step,
                         const DraftSlots& slots,
                         const PreviousEmbedding& prev_embedding) override {
    sample_each(step, slots, logits.columns, prev_embedding,
                [&](size_t sequence, size_t draft, const SamplingRow& own) {
                  float* row = logits.logits + draft * logits.columns;
                  if (logits.addition) {
                    std::transform(row, row + logits.columns,
                                   logits.addition + sequence * logits.columns, row, std::plus());
                  }
                  if (!logits.ids && own.sampling.temperature <= 0)
                    return kernels_.argmax(row, logits.columns);
                  return gumbel_max(logits.columns, own,
                                    [&](int i) { return std::pair{logits.token(i), row[i]}; });
                });
  }

  void sample_from_pool(const Activations& in, const CandidatePool& pool, float* logits,
                        int columns, const DraftStep& step, const DraftSlots& slots,
                        const PreviousEmbedding& prev_embedding) override {
    const int sequences = step.sequences.count, width = pool.down->outputs;
    auto* codes = codes_.reserve<float>(static_cast<size_t>(sequences) * width);
    project_cell(in, *pool.down, {RnnCell::Kind::Silu, width, nullptr, pool.precomputed, codes},
                 step, nullptr);
    backend_.project_logits(in, *pool.extra, sequences, 1, 0, pool.extra_out);
    pool_.for_each_light(sequences * pool.count, width / 4, [&](size_t i, int) {
      const size_t sequence = i / pool.count;
      const ptrdiff_t draft = step.draft(static_cast<int>(sequence));
      if (draft < 0) return;
      const float* code = codes + sequence * width;
      const float* row = pool.rows + i * width;
      logits[draft * columns + pool.columns[i]] +=
          sum_of(width, [&](int k) { return row[k] * code[k]; });
    });
    sample_each(step, slots, pool.count, prev_embedding,
                [&](size_t sequence, size_t draft, const SamplingRow& own) {
                  const int32_t* tokens = pool.columns + sequence * pool.count;
                  return gumbel_max(pool.count, own, [&](int i) {
                    return std::pair{tokens[i], logits[draft * columns + tokens[i]]};
                  });
                });
  }

  void max_from_step(const float* logits, int columns, const DraftStep& step, float* out) override {
    pool_.for_each_light(step.sequences.count, columns, [&](size_t sequence, int) {
      const DraftSequence span = step.sequences.spans[sequence];
      float* best = out + sequence * columns;
      std::fill_n(best, columns, -kInfinity);
      for (int index = step.index; index < span.drafts; ++index) {
        const float* row = logits + static_cast<size_t>(span.first_draft + index) * columns;
        for (int i = 0; i < columns; ++i) best[i] = std::max(best[i], row[i]);
      }
    });
  }

  void top_k(const float* logits, int rows, int columns, int k, int32_t* ids,
             float* values) override {
    check_top_k(k, columns);
    pool_.for_each(rows, [&](size_t row, int thread) {
      const float* x = logits + row * columns;
      std::vector<uint64_t>& ranks = ranks_[thread];
      collect_best(x, columns, k, ranks);
      std::ranges::sort(ranks, std::greater());
      for (int i = 0; i < k; ++i) {
        ids[row * k + i] = token_of(ranks[i]);
        values[row * k + i] = x[token_of(ranks[i])];
      }
    });
  }

  void score_edges(const Candidates& candidates, const DraftSequences& sequences,
                   const Lattice& lattice) override {
    check_lattice(lattice, sequences, candidates.count);
    const size_t count = candidates.count;
    const int rank = candidates.rank;
    pool_.for_each(sequences.count * sequences.longest, [&](int at, int) {
      const int sequence = at / sequences.longest, index = at % sequences.longest;
      const ptrdiff_t draft = DraftStep{sequences, index}.draft(sequence);
      if (draft < 0) return;
      const float* hidden = candidates.hidden + draft * rank;
      for (size_t a = 0; a < count; ++a) {
        const float* from = index == 0 ? candidates.anchors + static_cast<size_t>(sequence) * rank
                                       : candidates.predecessors + ((draft - 1) * count + a) * rank;
        for (size_t b = 0; b < count; ++b) {
          const float* to = candidates.successors + (draft * count + b) * rank;
          lattice.scores[(at * count + a) * count + b] =
              candidates.values[draft * count + b] +
              sum_of(rank, [&](int r) { return from[r] * hidden[r] * to[r]; });
        }
      }
    });
  }

  void walk(const Lattice& lattice, const int32_t* ids, int count, const DraftSequences& sequences,
            const DraftSlots& slots) override {
    check_lattice(lattice, sequences, count);
    for (size_t sequence = 0; sequence < static_cast<size_t>(sequences.count); ++sequence) {
      const DraftSequence span = sequences.spans[sequence];
      int taken = 0;
      for (int index = 0; index < span.drafts; ++index) {
        const size_t draft = span.first_draft + index;
        const SamplingRow& params = slots.sampling_rows[draft];
        const uint64_t key = noise_key(params.sampling.seed, params.position);
        const int32_t* tokens = ids + draft * count;
        const float* scores =
            lattice.scores + ((sequence * sequences.longest + index) * count + taken) * count;
        uint64_t leader = 0;
        for (int i = 0; i < count; ++i) {
          const float score = noisy_score(scores[i], params.sampling.temperature, key, tokens[i]);
          leader = std::max(leader, rank_of(score, i));
        }
        taken = token_of(leader);
        slots.tokens[params.slot] = tokens[taken];
      }
    }
  }

  void convolve_input(const Activations& in, const Convolution& convolution, int rows, int block,
                      Activations& out) override {
    backend_.project_logits(in, *convolution.projection, rows, 1, 0, convolution.deltas);
    const auto* y = reinterpret_cast<const float*>(
        static_cast<const HostActivations&>(in).read(InputFormat{}, rows, pool_));
    float* values = overwrite(out);
    pool_.for_each_light(rows, in.width, [&](size_t row, int) {
      std::fill_n(values + row * in.width, in.width, 0);
      add_convolved(convolution, 0, y, in.width, row, block, values + row * in.width);
    });
  }

  void convolve_output(const Activations& in, const Linear& linear, const Convolution& convolution,
                       int rows, int block, float* x) override {
    const int width = linear.weight->outputs;
    float* y = project(in, *linear.weight, rows);
    for (size_t row = 0; linear.bias && row < static_cast<size_t>(rows); ++row) {
      std::transform(linear.bias, linear.bias + width, y + row * width, y + row * width,
                     std::plus());
    }
    pool_.for_each_light(rows, width, [&](size_t row, int) {
      add_convolved(convolution, 1, y, width, row, block, x + row * width);
    });
  }

 private:
  // The result is valid until the next call.
  float* project(const Activations& in, const Weight& weight, int rows) {
    auto* out = projected_.reserve<float>(static_cast<size_t>(rows) * weight.outputs);
    backend_.project_logits(in, weight, rows, 1, 0, out);
    return out;
  }

  template <typename Candidate>
  static int32_t gumbel_max(int count, const SamplingRow& params, const Candidate& candidate) {
    const float temperature = params.sampling.temperature;
    const uint64_t key = noise_key(params.sampling.seed, params.position);
    uint64_t leader = 0;
    float lead = -kInfinity;
    for (int i = 0; i < count; ++i) {
      const auto [token, logit] = candidate(i);
      if (logit + temperature * gumbel_bound(noise_bits(key, token)) < lead) continue;
      leader = std::max(leader, rank_of(noisy_score(logit, temperature, key, token), token));
      lead = score_of(leader);
    }
    return token_of(leader);
  }

  // Gives each sequence of the step the token choose(sequence, draft, its params), and embeds it.
  template <typename Choose>
  void sample_each(const DraftStep& step, const DraftSlots& slots, int candidates,
                   const PreviousEmbedding& prev_embedding, const Choose& choose) {
    pool_.for_each_light(step.sequences.count, candidates, [&](int sequence, int) {
      if (const int draft = step.draft(sequence); draft >= 0) {
        slots.tokens[slots.sampling_rows[draft].slot] =
            choose(sequence, draft, slots.sampling_rows[draft]);
      }
    });
    if (!prev_embedding.table) return;
    const size_t width = prev_embedding.table->inputs;
    float* rows = overwrite(*prev_embedding.rows);
    for (int sequence = 0; sequence < step.sequences.count; ++sequence) {
      if (const int draft = step.draft(sequence); draft >= 0) {
        float* row = prev_embedding.floats + sequence * width;
        backend_.embed(*prev_embedding.table, &slots.tokens[slots.sampling_rows[draft].slot], 1, 1,
                       row);
        std::copy_n(row, width, rows + sequence * width);
      }
    }
  }

  // Collects up to 2k ranks at a time; each cut back to k raises the bar for the rest. Until a cut
  // has found k numbers, NaNs are collected too.
  void collect_best(const float* x, int columns, size_t k, std::vector<uint64_t>& ranks) const {
    const auto cut = [&] {
      std::nth_element(ranks.begin(), ranks.begin() + static_cast<ptrdiff_t>(k - 1), ranks.end(),
                       std::greater());
      ranks.resize(k);
      return score_of(ranks.back());
    };
    ranks.clear();
    float bar = std::numeric_limits<float>::quiet_NaN();
    for (int i = 0; i < columns; ++i) {
      if (!std::isnan(bar)) i = kernels_.find_at_least(x, i, columns, bar);
      if (i == columns) break;
      ranks.push_back(rank_of(x[i], i));
      if (ranks.size() == 2 * k) bar = cut();
    }
    cut();
  }

  Backend& backend_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Scratch codes_;
  Scratch projected_;
  std::vector<std::vector<uint64_t>> ranks_;  // per thread
};

}  // namespace

std::unique_ptr<DraftOps> make_draft_ops(Backend& backend, const Kernels& kernels,
                                         ThreadPool& pool) {
  return std::make_unique<CpuDraftOps>(backend, kernels, pool);
}

}  // namespace draftline::cpu
