// Rows are sorted by the experts they chose, so that each expert is an ordinary matmul of adjacent
// rows. All experts' panels then share one parallel loop for gate and up, and one for down.
#include "cpu/moe.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/matmul.h"

namespace draftline::cpu {
namespace {

// An expert with more rows takes them in blocks, so that they stay in the L2 cache.
constexpr int kGroupRows = 96;

struct Assignment {
  int expert;
  float weight;
};

void select_experts(const Router& router, std::span<const float> products, int token,
                    Assignment* assignments) {
  const auto score = [&](int e) { return router.score(router.biased_logit(e, products[e])); };
  int experts[kMaxExperts];
  if (router.table) {
    std::copy_n(router.table + static_cast<size_t>(token) * router.top_k, router.top_k, experts);
  } else {
    uint64_t keys[kMaxExperts];
    const int count = static_cast<int>(products.size());
    for (int e = 0; e < count; ++e) keys[e] = router.key(e, score(e));
    std::iota(experts, experts + count, 0);
    std::partial_sort(experts, experts + router.top_k, experts + count,
                      [&](int a, int b) { return keys[a] > keys[b]; });
  }
  float scores[kMaxExpertsPerToken] = {}, shares[kMaxExpertsPerToken] = {}, best = NAN, total = 0;
  for (int i = 0; i < router.top_k; ++i) {
    scores[i] = score(experts[i]);
    best = std::fmax(best, scores[i]);
  }
  for (int i = 0; i < router.top_k; ++i) {
    shares[i] = router.share(scores[i], best);
    total += shares[i];
  }
  for (int i = 0; i < router.top_k; ++i) {
    assignments[i] = {experts[i], router.routing_weight(experts[i], shares[i], total)};
  }
}

// The grouped GEMMs of the routed experts, or of the shared one. A slot holds one assignment of a
// row to an expert, and slots are sorted by expert.
class GroupedGemm {
 public:
  explicit GroupedGemm(ThreadPool& pool) : pool_(pool) {}

  // `assignments` has `top_k` entries for every row.
  void prepare(const Experts& experts, std::span<const Assignment> assignments, int top_k,
               const MoeInput& in) {
    experts_ = experts;
    assignments_ = assignments;
    top_k_ = top_k;
    width_ = in.normed.width;
    sort();
    if (slots() == 0) return;
    hidden_ = hidden_space_.reserve<float>(slots() * experts.width);
    results_ = result_space_.reserve<float>(slots() * width_);
    const bool alike = format_of(experts.gate).quantize == format_of(experts.up).quantize;
    gate_input_ = gather(in, format_of(experts.gate), input_spaces_[0]);
    up_input_ = alike ? gate_input_ : gather(in, format_of(experts.up), input_spaces_[1]);
  }

  int gate_items() const { return items(experts_.width); }
  void gate(int item) const {
    multiply(experts_.gate, experts_.width, item, gate_input_, hidden_, Epilogue::Store);
    multiply(experts_.up, experts_.width, item, up_input_, hidden_, Epilogue::Gate);
  }

  void quantize_hidden() {
    if (slots() == 0) return;
    const InputFormat& format = format_of(experts_.down);
    const int width = experts_.width;
    const size_t stride = format.row_bytes(width);
    down_input_ = reinterpret_cast<const std::byte*>(hidden_);
    if (!format.quantize) return;
    auto* rows = input_spaces_[0].reserve<std::byte>(slots() * stride);
    pool_.for_each_light(static_cast<int>(slots()), width, [&](size_t slot, int) {
      format.quantize(hidden_ + slot * width, width, rows + slot * stride);
    });
    down_input_ = rows;
  }

  int down_items() const { return items(width_); }
  void down(int item) const {
    multiply(experts_.down, width_, item, down_input_, results_, Epilogue::Store);
  }

  void add_results(size_t row, float* sum) const {
    for (size_t i = row * top_k_; i < (row + 1) * top_k_; ++i) {
      const float* result = results_ + static_cast<size_t>(slot_of_[i]) * width_;
      const float weight = assignments_[i].weight;
      for (int column = 0; column < width_; ++column) sum[column] += weight * result[column];
    }
  }

 private:
  struct ExpertRows {
    int expert;
    int first_slot;
    int slots;
  };

  static const InputFormat& format_of(const ExpertMatrix& stack) {
    return packed(*stack.weight).kernels().format;
  }
  size_t slots() const { return assignments_.size(); }
  int items(int outputs) const { return static_cast<int>(groups_.size()) * (outputs / kPanel); }

  void sort() {
    std::array<int, kMaxExperts> next{};  // at first, how many slots each expert needs
    for (const Assignment& assignment : assignments_) ++next[assignment.expert];
    groups_.clear();
    for (int expert = 0, slot = 0; expert < experts_.count; ++expert) {
      const int end = slot + std::exchange(next[expert], slot);
      for (int blocks = ceil_div(end - slot, kGroupRows); blocks > 0; --blocks) {
        groups_.push_back({expert, slot, ceil_div(end - slot, blocks)});
        slot += groups_.back().slots;
      }
    }
    slot_of_.clear();
    for (const Assignment& assignment : assignments_) slot_of_.push_back(next[assignment.expert]++);
  }

  // A row is quantized once, however many slots get a copy.
  const std::byte* gather(const MoeInput& in, const InputFormat& format, Scratch& space) {
    const size_t stride = format.row_bytes(in.normed.width);
    const std::byte* from =
        static_cast<const HostActivations&>(in.normed).read(format, in.rows, pool_);
    if (experts_.count == 1) return from;
    auto* to = space.reserve<std::byte>(slots() * stride);
    pool_.for_each_light(static_cast<int>(slots()), static_cast<int>(stride / 16), [&](int i, int) {
      std::memcpy(to + slot_of_[i] * stride, from + i / top_k_ * stride, stride);
    });
    return to;
  }

  // An item is one panel of one group.
  void multiply(const ExpertMatrix& stack, int outputs, int item, const std::byte* in, float* out,
                Epilogue epilogue) const {
    const int panels = outputs / kPanel;
    const ExpertRows& group = groups_[item / panels];
    const PackedWeight& weight = packed(*stack.weight);
    MatmulArgs args = matmul_args(weight, in, out, epilogue);
    args.out_stride = outputs;
    args.gating = experts_.gating;
    args.first_output = stack.first_output(group.expert);
    args.weight_scale = weight.scale_of_row(args.first_output);
    args.bias = stack.bias;
    weight.kernels().multiply(args, args.first_output / kPanel + item % panels, group.first_slot,
                              group.slots);
  }

  ThreadPool& pool_;
  Experts experts_;
  std::span<const Assignment> assignments_;
  int top_k_ = 0;
  int width_ = 0;
  std::vector<int> slot_of_;  // by assignment
  std::vector<ExpertRows> groups_;

  Scratch input_spaces_[2], hidden_space_, result_space_;
  const std::byte *gate_input_ = nullptr, *up_input_ = nullptr, *down_input_ = nullptr;
  float* hidden_ = nullptr;   // [slot][experts_.width]
  float* results_ = nullptr;  // [slot][width_]
};

class CpuMoeOps final : public MoeOps {
 public:
  CpuMoeOps(const Kernels& kernels, ThreadPool& pool, WeightArena& arena)
      : kernels_(kernels), pool_(pool), arena_(arena), routed_(pool), shared_(pool) {}

  std::unique_ptr<Weight> load_router(std::span<const float> matrix, int inputs) override {
    const Tensor tensor{
        "router", DType::F32, {inputs, std::ssize(matrix) / inputs, 1, 1}, 2, as_bytes(matrix)};
    return std::make_unique<PackedWeight>(tensor, kernels_, arena_, pool_);
  }

  void forward(const Moe& moe, const MoeInput& in, float* out) override {
    run(moe, in);
    const int width = in.normed.width;
    pool_.for_each_light(in.rows, width, [&](size_t row, int) {
      std::fill_n(out + row * width, width, 0.0F);
      add_results(row, out + row * width);
    });
  }

  void forward_residual(const Moe& moe, const MoeInput& in, float* x, const RmsNorm& norm,
                        Activations& out) override {
    run(moe, in);
    const int width = out.width;
    float* normed = overwrite(out);
    pool_.for_each_light(in.rows, 2 * width, [&](size_t row, int) {
      add_results(row, x + row * width);
      kernels_.rms_norm(x + row * width, width, norm, normed + row * width);
    });
  }

 private:
  void run(const Moe& moe, const MoeInput& in) {
    route(moe, in);
    routed_.prepare(moe.routed, assignments_, moe.router.top_k, in);
    shared_.prepare(moe.shared, shared_assignments_, moe.shared.count, in);
    run_both(&GroupedGemm::gate_items, &GroupedGemm::gate);
    routed_.quantize_hidden();
    shared_.quantize_hidden();
    run_both(&GroupedGemm::down_items, &GroupedGemm::down);
  }

  void run_both(int (GroupedGemm::*items)() const, void (GroupedGemm::*work)(int) const) {
    const int routed = (routed_.*items)();
    pool_.for_each(routed + (shared_.*items)(), [&](int item, int) {
      item < routed ? (routed_.*work)(item) : (shared_.*work)(item - routed);
    });
  }

  void add_results(size_t row, float* sum) const {
    routed_.add_results(row, sum);
    shared_.add_results(row, sum);
  }

  void route(const Moe& moe, const MoeInput& in) {
    const Router& router = moe.router;
    const PackedWeight& weight = packed(*router.weight);
    const int width = weight.inputs, outputs = weight.outputs, experts = moe.routed.count;
    auto* normed = router_space_.reserve<float>(static_cast<size_t>(in.rows) * (width + outputs));
    float* logits = normed + static_cast<size_t>(in.rows) * width;
    pool_.for_each_light(in.rows, width / 2, [&](size_t row, int) {
      kernels_.rms_norm(in.x + row * width, width, router.norm, normed + row * width);
    });
    const Matmul matmul{matmul_args(weight, reinterpret_cast<const std::byte*>(normed), logits),
                        weight.kernels().multiply, weight.panels()};
    for_each_panel(pool_, matmul, matmul.panels, in.rows, matmul);

    assignments_.resize(static_cast<size_t>(in.rows) * router.top_k);
    shared_assignments_.assign(static_cast<size_t>(in.rows) * moe.shared.count, {0, 1});
    pool_.for_each_light(in.rows, 8 * experts, [&](size_t row, int) {
      const float* own = logits + row * outputs;
      select_experts(router, std::span(own, experts), router.table ? in.tokens[row] : 0,
                     &assignments_[row * router.top_k]);
      if (outputs > experts) shared_assignments_[row].weight = 1 / (1 + std::exp(-own[experts]));
    });
  }

  const Kernels& kernels_;
  ThreadPool& pool_;
  WeightArena& arena_;
  Scratch router_space_;
  std::vector<Assignment> assignments_, shared_assignments_;  // by row
  GroupedGemm routed_, shared_;
};

}  // namespace

std::unique_ptr<MoeOps> make_moe_ops(const Kernels& kernels, ThreadPool& pool, WeightArena& arena) {
  return std::make_unique<CpuMoeOps>(kernels, pool, arena);
}

}  // namespace draftline::cpu
