#include "models/llama.h"

#include "models/decoder.h"

namespace draftline {
namespace {

constexpr int kMaxVocabulary = 1 << 21;

class Llama final : public Target {
 public:
  Llama(Loader& loader, const std::string& prefix, Decoder::Style style)
      : decoder_(loader, prefix, style) {
    ModelShape& shape = decoder_.shape();
    shape.vocabulary = loader.rows_of("token_embd.weight");
    if (shape.vocabulary > kMaxVocabulary) {
      loader.keys().refuse(Fault::Unsupported, "the vocabulary has ", shape.vocabulary,
                           " tokens; the limit is ", kMaxVocabulary);
    }
    embedding_ = loader.matrix("token_embd.weight", shape.width, shape.vocabulary);
    head_ = loader.has("output.weight")
                ? loader.matrix("output.weight", shape.width, shape.vocabulary)
                : embedding_;
    stored_head_ = loader.find(loader.has("output.weight") ? "output.weight" : "token_embd.weight");
  }

  const ModelShape& shape() const override { return decoder_.shape(); }
  const Weight* embedding() const override { return embedding_; }
  const Weight* head() const override { return head_; }
  const Tensor& stored_head() const override { return stored_head_; }

  void forward(Backend& ops, const Step& step, const int32_t* tokens, const Taps* taps,
               float* logits) const override {
    const Activations& states = decoder_.forward(ops, *embedding_, 1, step, tokens, taps);
    if (logits) ops.project_logits(states, *head_, step.row_count, 1, 0, logits);
  }

 private:
  Decoder decoder_;
  const Weight* embedding_;
  const Weight* head_;
  Tensor stored_head_;
};

std::unique_ptr<Target> load(Loader& loader, const std::string& prefix, Decoder::Style style) {
  const Metadata& keys = loader.keys();
  if (keys.integer(prefix + "expert_count", 0, 1 << 30, 0) > 0) {
    keys.refuse(Fault::Unsupported, "mixtures of experts are not supported");
  }
  if (!keys.flag(prefix + "attention.causal", true)) {
    keys.refuse(Fault::Unsupported, "its attention is not causal, so it cannot generate text");
  }
  return std::make_unique<Llama>(loader, prefix, style);
}

}  // namespace

std::unique_ptr<Target> load_llama(Loader& loader) {
  return load(loader, "llama.", {.adjacent_rope = true});
}

std::unique_ptr<Target> load_qwen2(Loader& loader) { return load(loader, "qwen2.", {}); }

std::unique_ptr<Target> load_qwen3(Loader& loader) {
  return load(loader, "qwen3.", {.qk_norm = true});
}

}  // namespace draftline
