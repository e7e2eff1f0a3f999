#include "models/layers/language_model.h"

#include <algorithm>
#include <utility>

namespace draftline {
namespace {

constexpr int kMaxVocabulary = 1 << 21;
constexpr const char* kSuppressKey = "tokenizer.ggml.suppress_tokens";

class LanguageModel final : public Target {
 public:
  LanguageModel(std::unique_ptr<LayerStack> stack, EmbeddingAndHead lm)
      : stack_(std::move(stack)), lm_(std::move(lm)) {
    stack_->shape().vocabulary = lm_.vocabulary;
  }

  const ModelShape& shape() const override { return stack_->shape(); }
  const Weight* embedding() const override { return lm_.embedding; }
  const Weight* head() const override { return lm_.head; }
  RmsNorm final_norm() const override { return stack_->final_norm(); }
  const Tensor& stored_head() const override { return lm_.stored_head; }
  const Metadata& stored_keys() const override { return *lm_.stored_keys; }

  void forward(Backend& ops, const ForwardBatch& batch, const int32_t* tokens,
               const AuxHidden* aux_hidden, float* logits) const override {
    const Activations& states =
        stack_->forward(ops, *lm_.embedding, lm_.embedding_scale, batch, tokens, aux_hidden);
    if (logits) lm_.project(ops, states, batch.row_count, logits);
  }

 private:
  std::unique_ptr<LayerStack> stack_;
  EmbeddingAndHead lm_;
};

}  // namespace

EmbeddingAndHead::EmbeddingAndHead(Loader& loader, int width)
    : vocabulary(loader.rows_of("token_embd.weight")), stored_keys(&loader.keys()) {
  const Metadata& keys = loader.keys();
  if (vocabulary > kMaxVocabulary) {
    keys.refuse(Fault::Unsupported, "the vocabulary has ", vocabulary, " tokens; the limit is ",
                kMaxVocabulary);
  }
  loader.require(loader.traits().sampling(vocabulary), "its vocabulary");
  const bool tied = !loader.has("output.weight");
  const char* head_name = tied ? "token_embd.weight" : "output.weight";
  if (!tied) embedding = loader.table("token_embd.weight", width, vocabulary);
  head = loader.lm_head(head_name, width, vocabulary);
  if (tied) embedding = head;
  stored_head = loader.take_matrix(head_name, width, vocabulary);
  if (keys.has(kSuppressKey)) {
    std::vector<int32_t> tokens = keys.integers(kSuppressKey, 0, vocabulary - 1);
    std::ranges::sort(tokens);
    tokens.erase(std::ranges::unique(tokens).begin(), tokens.end());
    suppressed = loader.constants(tokens);
    suppressed_count = static_cast<int>(tokens.size());
  }
}

void EmbeddingAndHead::project(Backend& ops, const Activations& states, int rows,
                               float* logits) const {
  ops.project_logits(states, *head, rows, 1, softcap, logits);
  if (suppressed_count > 0) ops.suppress(logits, rows, vocabulary, suppressed, suppressed_count);
}

std::unique_ptr<Target> make_target(std::unique_ptr<LayerStack> stack, const EmbeddingAndHead& lm) {
  return std::make_unique<LanguageModel>(std::move(stack), lm);
}

std::unique_ptr<Target> make_target(Decoder decoder, const EmbeddingAndHead& lm) {
  return make_target(std::make_unique<Decoder>(std::move(decoder)), lm);
}

}  // namespace draftline
