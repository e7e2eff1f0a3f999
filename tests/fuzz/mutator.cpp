// Edits a header's keys, dimensions and types. A changed size seldom gets past the first tensor, so
// the mutator then reads the loader's complaints, and gives it the tensors that it asks for.
#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdint>
#include <deque>
#include <iterator>
#include <random>

#include "cpu/backend.h"
#include "input.h"
#include "models/registry.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace draftline::fuzz {
namespace {

constexpr int kMostRepairs = 48;

constexpr int64_t kSmall[] = {0, 1, 2, 3, 4, 5, 7, 8, 16, 17, 32, 33, 48, 63, 64, 65, 96, 128, 256};
constexpr int64_t kLarge[] = {-1,      511,     512,     513,       1024,      4096,
                              1 << 14, 1 << 16, 1 << 17, 1 << 18,   1 << 21,   1 << 24,
                              1 << 30, INT_MAX, INT_MIN, 1LL << 32, INT64_MAX, INT64_MIN};
constexpr double kReals[] = {0, -1, 1e-45, 1e-6, 0.5, 1, 1.000002, 2, 1e6, 3e38, 1e300, NAN};
constexpr std::string_view kTexts[] = {"llama",  "qwen2",  "qwen3", "qwen3moe", "qwen35", "gemma4",
                                       "dflash", "linear", "yarn",  "none",     "silu",   ""};

// What the seeds may lack. A key that begins with a dot follows the architecture's name.
constexpr std::string_view kKeys[] = {"fuzz.noise",
                                      "fuzz.prompt",
                                      "general.alignment",
                                      "split.count",
                                      "draftline.shortlist",
                                      "tokenizer.ggml.suppress_tokens",
                                      ".attention.causal",
                                      ".attention.causal_pattern",
                                      ".attention.recurrent_layers",
                                      ".attention.scale",
                                      ".attention.shared_kv_layers",
                                      ".attention.sliding_window",
                                      ".attention.sliding_window_pattern",
                                      ".embedding_scale",
                                      ".embedding_length_per_layer_input",
                                      ".expert_shared_count",
                                      ".final_logit_softcapping",
                                      ".has_confidence_head",
                                      ".logit_scale",
                                      ".nextn_predict_layers",
                                      ".rope.scaling.factor",
                                      ".rope.scaling.original_context_length",
                                      ".rope.scaling.type",
                                      ".rope.scaling.yarn_beta_fast",
                                      ".sample_from_anchor",
                                      ".swiglu_clamp_shexp"};
constexpr std::string_view kTensors[] = {"output.weight",
                                         "token_embd.weight",
                                         "rope_freqs.weight",
                                         "d2t",
                                         "conf_proj.weight",
                                         "markov_gate.weight",
                                         "markov_joint.weight",
                                         "blk.0.attn_qkv.weight",
                                         "blk.0.attn_q.bias",
                                         "blk.0.attn_output.bias",
                                         "blk.0.ffn_up.bias",
                                         "blk.0.ffn_down.bias",
                                         "blk.0.attn_v.weight",
                                         "blk.0.attn_qkv_gate.weight",
                                         "blk.0.ssm_beta_alpha.weight",
                                         "blk.0.ffn_gate_inp.weight",
                                         "blk.0.ffn_gate_inp.scale",
                                         "blk.0.ffn_gate_up_exps.weight",
                                         "blk.0.ffn_down_exps.scale",
                                         "blk.0.layer_output_scale.weight",
                                         "blk.0.post_ffw_norm.weight"};

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  bool one_in(size_t count) { return random_() % count == 0; }

  void mutate(Header& header) {
    if (header.keys.empty() || header.tensors.empty()) return;
    switch (random_() % 12) {
      case 0:
        header.keys[new_key(header)] = any_value();
        return;
      case 1:
        header.keys.erase(std::string(pick(header.keys).first));
        return;
      case 2:
        pick(header.keys).second = any_value();
        return;
      case 3:
        return retype(header);
      case 4:
        return resize(header);
      case 5:
        return add_or_remove(header);
      default:
        std::visit([&](auto& value) { vary(value); }, pick(header.keys).second);
    }
  }

 private:
  template <typename Range>
  std::ranges::range_reference_t<Range> pick(Range& range) {
    return *std::next(std::begin(range), random_() % std::size(range));
  }

  void vary(bool& value) { value = one_in(2); }
  void vary(uint64_t& value) { value = ~value; }
  void vary(int64_t& value) { value = one_in(4) ? pick(kLarge) : pick(kSmall); }
  void vary(double& value) { value = pick(kReals); }
  void vary(std::string_view& value) { value = pick(kTexts); }

  template <typename T>
  void vary(std::vector<T>& values) {
    T value{};
    vary(value);
    if (values.empty() || one_in(3)) {
      values.resize(pick(kSmall), value);
    } else {
      values[random_() % values.size()] = value;
    }
  }

  Value any_value() {
    const Value kinds[] = {true,
                           int64_t{},
                           int64_t{},
                           uint64_t{},
                           0.0,
                           std::string_view{},
                           std::vector<bool>(3),
                           std::vector<int64_t>{2, 1, 4},
                           std::vector<double>(4)};
    Value value = pick(kinds);
    std::visit([&](auto& each) { vary(each); }, value);
    return value;
  }

  std::string new_key(const Header& header) {
    const std::string_view key = pick(kKeys);
    const auto found = header.keys.find("general.architecture");
    const auto* name =
        found == header.keys.end() ? nullptr : std::get_if<std::string_view>(&found->second);
    return concat(name && key.starts_with('.') ? *name : "", key);
  }

  void retype(Header& header) {
    const TypeInfo* type = find_type(random_() % 44);
    if (!type) return;
    const bool all = one_in(2);
    const Tensor* chosen = &pick(header.tensors);
    for (Tensor& tensor : header.tensors) {
      const bool fits = tensor.columns() % type->block_values == 0;
      if (fits && (&tensor == chosen || (all && is_supported(tensor.type)))) {
        tensor.type = static_cast<DType>(type->id);
      }
    }
  }

  // One extent, or that number wherever it stands, as for a vocabulary.
  void resize(Header& header) {
    int64_t& extent = pick(header.tensors).shape[random_() % 2];
    const int64_t old = extent;
    vary(extent);
    const int64_t fresh = extent = std::clamp<int64_t>(extent, 1, INT_MAX);
    const bool everywhere = old > 1 && one_in(2);
    for (Tensor& tensor : header.tensors) {
      tensor.rank = std::max(tensor.rank, 2);
      if (everywhere) std::ranges::replace(tensor.shape, old, fresh);
    }
  }

  void add_or_remove(Header& header) {
    const bool adds = one_in(2);
    const std::string name(adds ? pick(kTensors) : pick(header.tensors).name);
    if (std::erase_if(header.tensors, [&](const Tensor& each) { return each.name == name; }))
      return;
    const auto type = static_cast<DType>(name == "d2t" ? 27 : 0);
    header.tensors.push_back({name, type, {32, 1, 1, 1}, 2});
  }

  std::mt19937 random_;
};

// Why the file is refused, or nothing.
std::string complaint(const Header& header, const Target* target) try {
  const MemoryFile file(header.encode());
  const GgufFile gguf(file.path());
  Loader loader(gguf, cpu::traits());
  if (is_drafter(gguf.metadata())) {
    load_drafter(loader, target);
  } else {
    load_target(loader);
  }
  return {};
} catch (const Error& error) {
  return error.what();
}

// The name without its layer.
std::string_view role_of(std::string_view name) {
  return name.starts_with("blk.") ? name.substr(name.find('.', 4) + 1) : name;
}

// False if the complaint is not about a tensor.
bool repair(Header& header, const std::string& complaint) {
  constexpr std::string_view kBefore = ": tensor ", kWanted = "call for [";
  const size_t start = complaint.find(kBefore);
  if (start == std::string::npos) return false;
  const std::string rest = complaint.substr(start + kBefore.size());
  const std::string name = rest.substr(0, rest.find(' '));
  auto& tensors = header.tensors;
  const auto named = std::ranges::find(tensors, name, &Tensor::name);
  if (named == tensors.end()) {
    const auto like = std::ranges::find(tensors, role_of(name),
                                        [](const Tensor& each) { return role_of(each.name); });
    Tensor added = like == tensors.end() ? Tensor{.shape = {32, 32, 1, 1}, .rank = 2} : *like;
    added.name = name;
    tensors.push_back(added);
    return rest.ends_with("is missing");
  }
  if (rest.ends_with("no use in this architecture")) {
    tensors.erase(named);
    return true;
  }
  const size_t wanted = rest.find(kWanted);
  if (wanted == std::string::npos) return false;
  decltype(Tensor::shape) shape{1, 1, 1, 1};
  std::istringstream numbers(rest.substr(wanted + kWanted.size()));
  char separator = ',';
  for (size_t i = 0; i < shape.size() && separator == ','; ++i) numbers >> shape[i] >> separator;
  const auto old = named->shape;
  for (Tensor& tensor : std::span(named, tensors.end())) {
    if (role_of(tensor.name) != role_of(name) || tensor.shape != old) continue;
    tensor.shape = shape;
    tensor.rank = 3;
    if (shape[0] % type_info(tensor.type).block_values != 0) tensor.type = DType::F32;
  }
  return true;
}

void repair_all(Header& header, const Target* target) {
  for (int i = 0; i < kMostRepairs && repair(header, complaint(header, target)); ++i) {
  }
}

std::string mutated(std::string_view input, Mutator& mutator) {
  std::deque<MemoryFile> files;  // which the headers' strings point into
  std::vector<Header> headers;
  for (const std::string_view header : split_headers(input)) {
    const auto [metadata, tensors] = files.emplace_back(header).parse();
    headers.push_back({metadata.entries(), tensors});
  }
  Header& chosen = mutator.one_in(4) ? headers.front() : headers.back();
  do mutator.mutate(chosen);
  while (mutator.one_in(3));

  const bool repairs = !mutator.one_in(5);
  if (repairs && &chosen == &headers.front()) repair_all(chosen, nullptr);
  std::string first = headers.front().encode();
  if (headers.size() == 1) return first;
  if (repairs && complaint(headers.front(), nullptr).empty()) {
    const MemoryFile file(first);
    const GgufFile gguf(file.path());
    Loader loader(gguf, cpu::traits());
    repair_all(headers.back(), load_target(loader).get());
  }
  return first + headers.back().encode();
}

}  // namespace
}  // namespace draftline::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  draftline::fuzz::Mutator mutator(seed);
  if (mutator.one_in(4)) return LLVMFuzzerMutate(data, size, max_size);
  try {
    const std::string input =
        draftline::fuzz::mutated({reinterpret_cast<const char*>(data), size}, mutator);
    if (input.size() > max_size) return size;
    std::ranges::copy(input, data);
    return input.size();
  } catch (const draftline::Error&) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
}
