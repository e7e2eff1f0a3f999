#include "reference.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"

namespace draftline::smoke {
namespace {

using Vector = std::vector<double>;
using Rows = std::vector<Vector>;

Vector times(const Matrix& matrix, const Vector& x) {
  Vector y;
  for (auto row = matrix.values.begin(); row != matrix.values.end(); row += matrix.columns) {
    y.push_back(std::inner_product(x.begin(), x.end(), row, 0.0));
  }
  return y;
}

void add(Vector& x, const Vector& y) {
  for (size_t i = 0; i < x.size(); ++i) x[i] += y[i];
}

// Each stretch as long as the weight is normalized apart, which makes this a per-head norm too.
Vector normalized(Vector x, const Matrix& weight) {
  for (auto part = x.begin(); part != x.end(); part += weight.columns) {
    const double squares = std::inner_product(part, part + weight.columns, part, 0.0);
    const double scale = 1 / std::sqrt(squares / weight.columns + kEpsilon);
    for (int i = 0; i < weight.columns; ++i) part[i] *= scale * weight.values[i];
  }
  return x;
}

Vector rotated(Vector x, int position, int size) {
  const int pairs = size / 2;
  for (auto head = x.begin(); head != x.end(); head += size) {
    for (int j = 0; j < (size == kGlobalHeadSize ? kTurningPairs : pairs); ++j) {
      const double angle = position * std::pow(kRopeBase, -1.0 * j / pairs);
      const double a = head[j];
      const double b = head[j + pairs];
      head[j] = a * std::cos(angle) - b * std::sin(angle);
      head[j + pairs] = a * std::sin(angle) + b * std::cos(angle);
    }
  }
  return x;
}

Vector attend(const Vector& query, const Rows& keys, const Rows& values, int first, int last,
              double scale) {
  const int size = static_cast<int>(query.size()) / kHeads;
  Vector out(query.size());
  for (int head = 0; head < kHeads; ++head) {
    const auto q = query.begin() + head * size;
    const int shared = head / (kHeads / kKvHeads) * size;
    Vector scores;
    for (int at = first; at <= last; ++at) {
      const double dot = std::inner_product(q, q + size, keys[at].begin() + shared, 0.0);
      scores.push_back(std::exp(dot * scale));
    }
    const double total = std::reduce(scores.begin(), scores.end());
    for (int at = first; at <= last; ++at) {
      for (int i = 0; i < size; ++i) {
        out[head * size + i] += scores[at - first] / total * values[at][shared + i];
      }
    }
  }
  return out;
}

double silu(double x) { return x / (1 + std::exp(-x)); }

double gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

// The rows of `x` follow those of `context`, which only give keys and values. A row looks back
// over `window` positions, its own included, or in both directions without limit if that is 0.
void run_layer(const Weights& weights, int layer, const Rows& context, int window, Rows& x) {
  const auto weight = [&](const char* name) -> const Matrix& {
    return weights.at(concat("blk.", layer, ".", name));
  };
  const bool gemma = is_gemma(weights);
  const int size = weight("attn_q_norm").columns;
  const auto join = [&](Vector& row, const Vector& y, const char* norm) {
    add(row, gemma ? normalized(y, weight(norm)) : y);
  };
  Rows inputs = context;
  for (const Vector& row : x) inputs.push_back(normalized(row, weight("attn_norm")));
  const int length = static_cast<int>(inputs.size());
  const auto project = [&](const char* matrix, const char* norm, int position) {
    return rotated(normalized(times(weight(matrix), inputs[position]), weight(norm)), position,
                   size);
  };
  Rows keys, values;
  for (int position = 0; position < length; ++position) {
    keys.push_back(project("attn_k", "attn_k_norm", position));
    const Vector value =
        times(weight(size == kGlobalHeadSize ? "attn_k" : "attn_v"), inputs[position]);
    values.push_back(gemma ? normalized(value, {size, std::vector(size, 1.0F)}) : value);
  }

  int position = static_cast<int>(context.size());
  for (Vector& row : x) {
    const Vector query = project("attn_q", "attn_q_norm", position);
    const int first = window > 0 ? std::max(0, position - window + 1) : 0;
    const int last = window > 0 ? position : length - 1;
    const Vector heads = attend(query, keys, values, first, last, gemma ? 1 : 1 / std::sqrt(size));
    join(row, times(weight("attn_output"), heads), "post_attention_norm");

    const Vector input = normalized(row, weight("ffn_norm"));
    const Vector gate = times(weight("ffn_gate"), input);
    Vector hidden = times(weight("ffn_up"), input);
    for (size_t i = 0; i < hidden.size(); ++i) hidden[i] *= gemma ? gelu(gate[i]) : silu(gate[i]);
    join(row, times(weight("ffn_down"), hidden), "post_ffw_norm");
    for (double& value : row) value *= gemma ? weight("layer_output_scale").values[0] : 1;
    ++position;
  }
}

Rows embed(const Weights& target, const std::vector<int32_t>& tokens) {
  Rows x;
  for (const int32_t token : tokens) {
    const auto row = target.at("token_embd").values.begin() + token * kWidth;
    x.emplace_back(row, row + kWidth);
    for (double& value : x.back()) value *= is_gemma(target) ? std::sqrt(kWidth) : 1;
  }
  return x;
}

// The residual stream after 0, 1, ... layers.
std::vector<Rows> target_streams(const Weights& target, const std::vector<int32_t>& tokens) {
  Rows x = embed(target, tokens);
  std::vector<Rows> streams{x};
  for (int layer = 0; layer < kTargetLayers; ++layer) {
    const bool slides = is_gemma(target) && layer < kTargetLayers - 1;
    run_layer(target, layer, {}, slides ? kTargetWindow : kContext, x);
    streams.push_back(x);
  }
  return streams;
}

Vector logits_of(const Rows& x, const Matrix& norm, const Weights& target) {
  const bool gemma = is_gemma(target);
  Vector logits;
  for (const Vector& row : x) {
    for (const double y :
         times(target.at(gemma ? "token_embd" : "output"), normalized(row, norm))) {
      logits.push_back(gemma ? kSoftcap * std::tanh(y / kSoftcap) : y);
    }
  }
  return logits;
}

}  // namespace

Vector target_logits(const Weights& target, const std::vector<int32_t>& tokens) {
  return logits_of(target_streams(target, tokens).back(), target.at("output_norm"), target);
}

Vector draft_logits(const Weights& target, const Weights& drafter,
                    const std::vector<int32_t>& tokens, int32_t anchor) {
  const std::vector<Rows> streams = target_streams(target, tokens);
  Rows context;
  for (size_t position = 0; position < tokens.size(); ++position) {
    Vector tapped;
    for (const int depth : kTaps) {
      const Vector& row = streams[depth][position];
      tapped.insert(tapped.end(), row.begin(), row.end());
    }
    context.push_back(normalized(times(drafter.at("fc"), tapped), drafter.at("enc.output_norm")));
  }

  std::vector<int32_t> block(kBlockSize, kMaskToken);
  block.front() = anchor;
  Rows x = embed(target, block);
  run_layer(drafter, 0, context, kWindow, x);
  run_layer(drafter, 1, context, 0, x);
  x.erase(x.begin());  // the anchor's row predicts nothing
  return logits_of(x, drafter.at("output_norm"), target);
}

}  // namespace draftline::smoke
