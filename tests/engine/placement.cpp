// A model that does not fit is offloaded as little as need be, and then decodes as before.
#include <unistd.h>

#include <filesystem>
#include <random>

#include "gguf_writer.h"
#include "graph_backend.h"
#include "ops/offload.h"
#include "replies.h"

namespace draftline::smoke {
namespace {

constexpr size_t kGiB = size_t{1} << 30;
constexpr int kLayers = 8, kExperts = 8, kLongContext = 1 << 16;

// The CPU posing as a GPU on which every weight takes 16 KiB. It holds offloaded ones like any
// other.
class SmallGpu final : public GraphBackend, BackendTraits, OffloadOps, MoeOps {
 public:
  size_t host_memory = 1000 * kGiB;
  int longest_pass = 0;

  const BackendTraits& traits() const override { return *this; }
  OffloadOps* offloading() override { return this; }
  MoeOps& moe() override { return *this; }

 private:
  struct Cache final : ExpertCache {
    ExpertReads reads() override { return {}; }
  };

  std::string_view name() const override { return "small gpu"; }
  size_t weight_bytes(const Tensor& matrix) const override {
    return matrix.rows() * matrix.columns() << 14;
  }
  size_t activation_bytes(int) const override { return 0; }
  Support matmul(const Tensor&) const override { return {}; }
  Support attention(const Attention&) const override { return {}; }
  Support sampling(int) const override { return {}; }
  Support moe(const Moe&, int) const override { return {}; }

  size_t free_host_memory() const override { return host_memory; }
  std::unique_ptr<Weight> load_to_host(const Tensor& matrix) override { return load(matrix); }
  std::unique_ptr<ExpertCache> expert_cache(const Experts& like, int layers, int slots) override {
    expect(slots >= like.count && slots < layers * like.count, "a cache of ", slots, " slots");
    return std::make_unique<Cache>();
  }

  std::unique_ptr<Weight> load_router(std::span<const float> matrix, int inputs) override {
    return cpu_->moe().load_router(matrix, inputs);
  }
  void forward(const Moe& moe, const MoeInput& in, float* out) override {
    cpu_->moe().forward(moe, in, out);
  }
  void forward_residual(const Moe& moe, const MoeInput& in, float* x, const RmsNorm& norm,
                        Activations& out) override {
    longest_pass = std::max(longest_pass, in.rows);
    cpu_->moe().forward_residual(moe, in, x, norm, out);
  }
};

// A Mixtral with a sliding window. On a SmallGpu its experts take 6 GiB, its attention 2 GiB, and
// its embedding and LM head 0.2 GiB each.
std::unique_ptr<GgufFile> mixtral() {
  GgufWriter file;
  file.add_text("general.architecture", "llama");
  for (const auto& [key, value] : std::map<std::string, int>{{"block_count", kLayers},
                                                             {"context_length", kLongContext},
                                                             {"embedding_length", kWidth},
                                                             {"feed_forward_length", 32},
                                                             {"attention.head_count", 2},
                                                             {"attention.sliding_window", 40},
                                                             {"expert_count", kExperts},
                                                             {"expert_used_count", 2}}) {
    file.add_integer("llama." + key, value);
  }
  file.add_real("llama.attention.layer_norm_rms_epsilon", kEpsilon);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the weights must repeat
  const auto add = [&](const std::string& name, size_t columns, size_t rows, size_t planes = 1) {
    std::vector<float> values(columns * rows * planes);
    for (float& value : values) value = std::normal_distribution<float>(rows == 1, 0.2F)(random);
    file.add_tensor(name + ".weight", columns, values, planes);
  };
  add("output_norm", kWidth, 1);
  for (const char* name : {"token_embd", "output"}) add(name, kWidth, kVocabulary);
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string block = concat("blk.", layer, ".");
    for (const char* name : {"attn_norm", "ffn_norm"}) add(block + name, kWidth, 1);
    for (const char* name : {"q", "k", "v", "output"}) add(block + "attn_" + name, kWidth, kWidth);
    add(block + "ffn_gate_inp", kWidth, kExperts);
    for (const char* name : {"ffn_gate_exps", "ffn_up_exps"})
      add(block + name, kWidth, 32, kExperts);
    add(block + "ffn_down_exps", 32, kWidth, kExperts);
  }
  const std::string path =
      std::filesystem::temp_directory_path() / concat("draftline-", getpid(), "-mixtral.gguf");
  file.write(path);
  auto opened = std::make_unique<GgufFile>(path);
  unlink(path.c_str());
  return opened;
}

size_t gibibytes(double count) { return static_cast<size_t>(count * kGiB); }

}  // namespace

void check(const DeviceOptions&) {
  const auto target = mixtral(), drafter = drafter_file(random_drafter(), random_target());
  const auto gpu = std::make_shared<SmallGpu>();
  const auto load = [&](double memory, const DrafterSource& draft = {}) {
    gpu->memory_left = gibibytes(memory);
    return load_engine(gpu, *target, draft);
  };
  const auto offloaded = [&](double memory) {
    const Offloaded bytes = load(memory)->offloaded();
    const size_t kept =
        gibibytes(8.41) - bytes.in_host_memory() + bytes.cached_experts + bytes.stream_buffers;
    expect(kept + (size_t{256} << 20) <= gibibytes(memory) && gibibytes(memory - 0.6) <= kept, kept,
           " bytes of weights were kept in ", memory, " GiB");
    return bytes;
  };

  expect(offloaded(9).in_host_memory() == 0, "a model that fits was offloaded");
  Offloaded bytes = offloaded(8.65);
  expect(bytes.tables > 0 && bytes.in_host_memory() == bytes.tables, "the embedding must go first");
  bytes = offloaded(8.25);
  expect(bytes.experts > 0 && bytes.experts < 3 * kGiB, "a small excess must offload few layers");
  bytes = offloaded(5);
  expect(bytes.experts == 6 * kGiB && bytes.matrices == 0, "experts must go before matrices");
  bytes = offloaded(2.6);
  expect(bytes.matrices > 0 && bytes.cached_experts == 6 * kGiB / kLayers, "matrices must go last");
  passed("the cheapest weights are offloaded first");

  const auto with_memory = [&](size_t memory, std::optional<int> context) {
    gpu->memory_left = memory;
    return load_engine(gpu, *target, {}, KvType::F16, context)->offloaded();
  };
  size_t too_little = gibibytes(8.65);
  for (size_t enough = gibibytes(9); too_little + 1 < enough;) {
    const size_t middle = too_little + (enough - too_little) / 2;
    (with_memory(middle, {}).in_host_memory() > 0 ? too_little : enough) = middle;
  }
  const int suggested = with_memory(too_little, {}).resident_context;
  expect(suggested > 0 && with_memory(too_little, suggested).in_host_memory() == 0 &&
             with_memory(too_little, suggested + 1).in_host_memory() > 0,
         suggested, " is not the longest context that needs no offloading");
  passed("the longest resident context is known");

  gpu->host_memory = 5 * kGiB;
  expect(offloaded(5).in_host_memory() <= gpu->host_memory, "the host's memory was exceeded");
  expect_fault(Fault::Device, "too little host memory", [&] { load(3.5); });
  gpu->host_memory = 1000 * kGiB;
  expect_fault(Fault::Device, "too little GPU memory", [&] { load(1); });
  expect_fault(Fault::Device, "an optional drafter that would push the target out",
               [&] { load(9, {.file = drafter.get(), .optional = true}); });

  const Tokens prompt = random_tokens(kMaxLongRows + 300, 1);
  const GenerationOptions options{.max_tokens = 12, .alternatives = 3, .trace = true};
  const auto reply = [&](double memory, int longest_pass) {
    gpu->longest_pass = 0;
    const auto engine = load(memory, {.file = drafter.get(), .optional = true});
    const auto session = std::make_shared<Session>(
        engine, SessionOptions{.source = DraftSource::Model, .draft_tokens = 3});
    const auto generation = generate(session, prompt, options);
    expect(gpu->longest_pass == longest_pass, "the longest pass had ", gpu->longest_pass, " rows");
    return std::tuple(generation->take_logprobs(), session->target_state(), session->draft_state());
  };
  const auto [scores, state, draft_state] = reply(100, kMaxRows);
  const auto [long_scores, long_state, long_draft_state] = reply(7.5, kMaxLongRows);
  expect(same_bits(scores, long_scores) && state == long_state && draft_state == long_draft_state,
         "longer passes changed the results");
  passed("offloaded experts get longer passes, with the same bits");
}

}  // namespace draftline::smoke
