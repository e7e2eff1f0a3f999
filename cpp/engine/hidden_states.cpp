#include "engine/hidden_states.h"

#include <algorithm>
#include <deque>

namespace draftline {
namespace {

// Returns the number of tokens.
size_t check_texts(const ModelShape& shape, std::span<const std::vector<int32_t>> texts,
                   std::span<const int> depths) {
  for (const int depth : depths) {
    if (depth < 0 || depth > shape.layers) {
      fail(Fault::Argument, "a depth must be from 0 to ", shape.layers, ", not ", depth);
    }
  }
  size_t tokens = 0;
  for (const std::vector<int32_t>& text : texts) {
    if (text.empty() || std::ssize(text) > shape.context) {
      fail(Fault::Context, "a text must have 1 to ", shape.context, " tokens, not ", text.size());
    }
    check_ids(text, shape.vocabulary, "token id");
    tokens += text.size();
  }
  return tokens;
}

void launch_passes(Engine& engine, std::span<const std::vector<int32_t>> texts, size_t tokens,
                   const std::vector<int>& depths, std::span<float> out) {
  const size_t width = engine.shape().hidden_size;
  Runner& runner = engine.runner();
  const int max_rows = engine.shape().max_rows;
  std::deque<Sequence> sequences;  // those in the next pass, of which the last may go on after it
  for (size_t done = 0; done < tokens;) {
    std::vector<Chunk> chunks;
    std::vector<int32_t> ids;
    while (std::ssize(ids) < max_rows && done + ids.size() < tokens) {
      if (chunks.size() == sequences.size()) {
        const int length = static_cast<int>(texts.front().size());
        sequences.emplace_back(runner.new_sequence(length, false)).append(texts.front());
        texts = texts.subspan(1);
      }
      Sequence& sequence = sequences.back();
      const int rows = std::min(sequence.pending(), max_rows - static_cast<int>(ids.size()));
      const auto first = sequence.tokens().begin() + sequence.computed();
      ids.insert(ids.end(), first, first + rows);
      chunks.push_back({&sequence, rows});
    }
    AuxHidden aux_hidden{.depths = depths};
    for (size_t i = 0; i < depths.size(); ++i) {
      aux_hidden.floats.push_back(&out[(i * tokens + done) * width]);
    }

    // Each pass writes to other addresses, so it is not worth a CUDA graph.
    runner.begin(Runner::Pass::Prefill);
    const int32_t* staged_ids = runner.staging().put(ids);
    const ForwardBatch batch = runner.stage(chunks, RowKind::CatchUp).batch;
    runner.staging().upload();
    runner.target().forward(runner.backend(), batch, staged_ids, &aux_hidden, nullptr);

    for (const auto& [sequence, rows] : chunks) sequence->commit(rows);
    while (!sequences.empty() && sequences.front().pending() == 0) sequences.pop_front();
    done += ids.size();
  }
}

}  // namespace

void write_hidden_states(Engine& engine, std::span<const std::vector<int32_t>> texts,
                         const std::vector<int>& depths, std::span<float> out) {
  const size_t tokens = check_texts(engine.shape(), texts, depths);
  if (out.size() != depths.size() * tokens * engine.shape().hidden_size) {
    fail(Fault::Argument, "the output has the wrong size");
  }

  const std::scoped_lock lock(engine.mutex());
  try {
    launch_passes(engine, texts, tokens, depths, out);
  } catch (...) {
    engine.runner().backend().synchronize();  // earlier passes may still be writing to `out`
    throw;
  }
  engine.runner().backend().synchronize();
}

}  // namespace draftline
