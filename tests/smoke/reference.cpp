#include "reference.h"

#include <cmath>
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

Vector rotated(Vector x, int position) {
  constexpr int kPairs = kHeadSize / 2;
  for (auto head = x.begin(); head != x.end(); head += kHeadSize) {
    for (int j = 0; j < kPairs; ++j) {
      const double angle = position * std::pow(kRopeBase, -1.0 * j / kPairs);
      const double a = head[j];
      const double b = head[j + kPairs];
      head[j] = a * std::cos(angle) - b * std::sin(angle);
      head[j + kPairs] = a * std::sin(angle) + b * std::cos(angle);
    }
  }
  return x;
}

Vector attend(const Vector& query, const Rows& keys, const Rows& values, int first, int last) {
  Vector out(query.size());
  for (int head = 0; head < kHeads; ++head) {
    const auto q = query.begin() + head * kHeadSize;
    const int shared = head / (kHeads / kKvHeads) * kHeadSize;
    Vector scores;
    for (int at = first; at <= last; ++at) {
      const double dot = std::inner_product(q, q + kHeadSize, keys[at].begin() + shared, 0.0);
      scores.push_back(std::exp(dot / std::sqrt(kHeadSize)));
    }
    const double total = std::reduce(scores.begin(), scores.end());
    for (int at = first; at <= last; ++at) {
      for (int i = 0; i < kHeadSize; ++i) {
        out[head * kHeadSize + i] += scores[at - first] / total * values[at][shared + i];
      }
    }
  }
  return out;
}

// The rows of `x` follow those of `context`, which only give keys and values. A row looks back
// over `window` positions, its own included, or in both directions without limit if that is 0.
void run_layer(const Weights& weights, int layer, const Rows& context, int window, Rows& x) {
  const auto weight = [&](const char* name) -> const Matrix& {
    return weights.at(concat("blk.", layer, ".", name));
  };
  Rows inputs = context;
  for (const Vector& row : x) inputs.push_back(normalized(row, weight("attn_norm")));
  const int length = static_cast<int>(inputs.size());
  const auto project = [&](const char* matrix, const char* norm, int position) {
    return rotated(normalized(times(weight(matrix), inputs[position]), weight(norm)), position);
  };
  Rows keys, values;
  for (int position = 0; position < length; ++position) {
    keys.push_back(project("attn_k", "attn_k_norm", position));
    values.push_back(times(weight("attn_v"), inputs[position]));
  }

  int position = static_cast<int>(context.size());
  for (Vector& row : x) {
    const Vector query = project("attn_q", "attn_q_norm", position);
    const int first = window > 0 ? std::max(0, position - window + 1) : 0;
    const int last = window > 0 ? position : length - 1;
    add(row, times(weight("attn_output"), attend(query, keys, values, first, last)));

    const Vector input = normalized(row, weight("ffn_norm"));
    const Vector gate = times(weight("ffn_gate"), input);
    Vector hidden = times(weight("ffn_up"), input);
    for (size_t i = 0; i < hidden.size(); ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
    add(row, times(weight("ffn_down"), hidden));
    ++position;
  }
}

Rows embed(const Weights& target, const std::vector<int32_t>& tokens) {
  Rows x;
  for (const int32_t token : tokens) {
    const auto row = target.at("token_embd").values.begin() + token * kWidth;
    x.emplace_back(row, row + kWidth);
  }
  return x;
}

// The residual stream after 0, 1, ... layers.
std::vector<Rows> target_streams(const Weights& target, const std::vector<int32_t>& tokens) {
  Rows x = embed(target, tokens);
  std::vector<Rows> streams{x};
  for (int layer = 0; layer < kTargetLayers; ++layer) {
    run_layer(target, layer, {}, kContext, x);
    streams.push_back(x);
  }
  return streams;
}

Vector logits_of(const Rows& x, const Matrix& norm, const Matrix& head) {
  Vector logits;
  for (const Vector& row : x) {
    const Vector scores = times(head, normalized(row, norm));
    logits.insert(logits.end(), scores.begin(), scores.end());
  }
  return logits;
}

}  // namespace

Vector target_logits(const Weights& target, const std::vector<int32_t>& tokens) {
  return logits_of(target_streams(target, tokens).back(), target.at("output_norm"),
                   target.at("output"));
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
  return logits_of(x, drafter.at("output_norm"), target.at("output"));
}

}  // namespace draftline::smoke
