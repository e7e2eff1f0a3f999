// Reads a Gated DeltaNet's keys and tensors, declares its recurrent state, and calls its op.
// ops/recurrent.h has the equations.
#include "models/layers/delta_net.h"

#include <vector>

namespace draftline {
namespace {

DeltaNet read_net(const BlockLoader& block) {
  const Metadata& keys = block.keys();
  const int taps = block.integer("ssm.conv_kernel", 1, kMaxWidth);
  if (taps != DeltaNet::kTaps) {
    keys.refuse(Fault::Unsupported, block.prefix, "ssm.conv_kernel is ", taps, "; only ",
                DeltaNet::kTaps, " is supported");
  }
  // GGUF reuses the names of Mamba's keys.
  const DeltaNet net{.key_heads = block.integer("ssm.group_count", 1, kMaxHeads),
                     .value_heads = block.integer("ssm.time_step_rank", 1, kMaxHeads),
                     .head_size = block.integer("ssm.state_size", 1, kMaxWidth)};
  if (net.head_size != 32 && net.head_size != 64 && net.head_size != 128) {
    keys.refuse(Fault::Unsupported, block.prefix, "ssm.state_size is ", net.head_size,
                "; 32, 64 and 128 are supported");
  }
  if (net.value_heads % net.key_heads != 0) {
    keys.refuse(Fault::Format, net.value_heads, " value heads cannot share ", net.key_heads,
                " key heads evenly");
  }
  const int inner = block.integer("ssm.inner_size", 1, kMaxWidth, net.value_width());
  if (inner != net.value_width()) {
    keys.refuse(Fault::Unsupported, block.prefix, "ssm.inner_size is ", inner, ", not ",
                net.value_width(), ": keys and values of different lengths are not supported");
  }
  return net;
}

// Two matrices, or one that holds the rows of both.
void load_pair(const BlockLoader& block, const char* both, const char* first, int first_outputs,
               const char* second, int second_outputs, Linear* pair) {
  if (block.has(concat(both, ".weight"))) {
    pair[0] = block.linear(both, block.hidden_size(), first_outputs + second_outputs);
  } else {
    pair[0] = block.linear(first, block.hidden_size(), first_outputs);
    pair[1] = block.linear(second, block.hidden_size(), second_outputs);
  }
}

// Early Qwen3-Next files keep the checkpoint's matrix, which has q, k, v and z for one key head
// after another.
const Weight* load_interleaved(const BlockLoader& block, const DeltaNet& net) {
  const int size = net.head_size, values = net.group_size() * size, stride = 2 * (size + values);
  const Tensor& stored = block.loader.take_matrix(block.name("ssm_in.weight"), block.hidden_size(),
                                                  net.key_heads * stride);
  std::vector<int32_t> rows;
  int first = 0;
  for (const int count : {size, size, values, values}) {
    for (int i = 0; i < net.key_heads * count; ++i) {
      rows.push_back(i / count * stride + first + i % count);
    }
    first += count;
  }
  return block.loader.gather(stored, rows);
}

}  // namespace

GatedDeltaNet::GatedDeltaNet(const BlockLoader& block, Config config) : net_(read_net(block)) {
  net_.grouped = config.grouped;
  Loader& loader = block.loader;
  block.require(loader.traits().delta_net(net_), "Gated DeltaNet");
  const int heads = net_.value_heads, values = net_.value_width();
  const int channels = 2 * net_.key_width() + values;
  if (net_.grouped && block.has("ssm_in.weight")) {
    net_.projections[0] = {load_interleaved(block, net_)};
  } else {
    load_pair(block, "attn_qkv_gate", "attn_qkv", channels, "attn_gate", values, net_.projections);
  }
  if (net_.grouped) {
    net_.projections[2] = block.linear("ssm_ba", block.hidden_size(), 2 * heads);
  } else {
    load_pair(block, "ssm_beta_alpha", "ssm_beta", heads, "ssm_alpha", heads, net_.projections + 2);
  }
  net_.convolution = loader.vector(block.name("ssm_conv1d.weight"), DeltaNet::kTaps, channels);
  net_.decay_rate = loader.vector(block.name("ssm_a"), heads);
  net_.decay_bias = loader.vector(block.name("ssm_dt.bias"), heads);
  net_.norm = block.norm("ssm_norm", net_.head_size);
  output_ = block.linear("ssm_out", values, block.hidden_size());
  mixed_ = loader.shared_activations("attended", values);
  recurrent_layout_ = block.shape.declare(
      net_.recurrent_layout(),
      [net = net_](Backend& ops, const RecurrentLayout& own, const ForwardBatch& batch) {
        ops.recurrent().replay_log(net, own, batch);
      });
}

OutputProjection GatedDeltaNet::operator()(const ForwardPass& pass, const Activations& in) const {
  pass.ops.recurrent().delta_net(in, net_, pass.shape.recurrent_layouts[recurrent_layout_],
                                 pass.batch, *mixed_);
  return {*mixed_, output_};
}

}  // namespace draftline
