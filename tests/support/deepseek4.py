"""References for DeepSeek-V4: a tiny transformers target, and its DSpark drafter in NumPy."""

from dataclasses import dataclass

import numpy as np
import torch
import transformers

from draftline.synth import tiny_vocabulary
from support import gguf_files

_SIZES = {
    "vocab_size": tiny_vocabulary.SIZE,
    "hidden_size": 256,
    "moe_intermediate_size": 64,
    "num_attention_heads": 6,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 96,
    "o_groups": 3,
    "o_lora_rank": 32,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "index_n_heads": 20,
    "index_head_dim": 32,
    "index_topk": 12,
    "sliding_window": 24,
    "swiglu_limit": 1.0,
    "hc_eps": 1e-2,
    "max_position_embeddings": 2048,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 128,
    },
}


@torch.no_grad()
def build_target(ratios, hash_layers, **overrides):
    """Every parameter and buffer is random. Fresh sinks, biases and tables would all be zero."""
    settings = _SIZES | {"compress_ratios": ratios, "num_hash_layers": hash_layers} | overrides
    config = transformers.DeepseekV4Config(num_hidden_layers=len(ratios), **settings)
    model = transformers.DeepseekV4ForCausalLM(config)
    generator = torch.Generator().manual_seed(0)
    for name, values in model.state_dict().items():
        if name.endswith("tid2eid"):
            draws = torch.rand(len(values), config.n_routed_experts, generator=generator)
            values.copy_(draws.argsort()[:, : values.shape[1]])
        elif name.endswith(("position_bias", "sinks", "base", "embed_tokens.weight")):
            values.normal_(generator=generator)
        elif values.ndim == 1:
            centre = 0.0 if name.endswith("bias") else 1.0
            values.uniform_(centre - 0.5, centre + 0.5, generator=generator)
        else:
            values.normal_(0.0, values.shape[-1] ** -0.5, generator=generator)
    return model.eval()


@dataclass
class Trace:
    logits: np.ndarray
    depths: list  # the mean of the streams after each number of layers
    margins: np.ndarray  # by row: how narrowly its closest choice, of an expert or a key, was made


@torch.no_grad()
def run_target(model, ids):
    config, depths = model.config, [model.model.embed_tokens.weight[ids].numpy()]
    margins = [torch.ones(len(ids))]

    def gap(scores, count):
        best = scores.topk(count + 1).values
        return (best[:, -2] - best[:, -1]).nan_to_num(1.0)

    def routed(gate, _, result):
        scores = gate.score_fn(result[0]) + gate.e_score_correction_bias
        margins.append(gap(scores, gate.top_k))

    def indexed(_, __, scores):
        hidden = torch.arange(scores.shape[-1]) >= torch.arange(1, len(ids) + 1)[:, None] // 4
        if scores.shape[-1] > config.index_topk:
            margins.append(gap(scores[0].masked_fill(hidden, -torch.inf), config.index_topk))

    hooks = {
        "DeepseekV4TopKRouter": routed,
        "DeepseekV4IndexerScorer": indexed,
        "DeepseekV4DecoderLayer": lambda _, __, streams: depths.append(streams[0].mean(1).numpy()),
    }
    handles = [
        module.register_forward_hook(hooks[type(module).__name__])
        for module in model.modules()
        if type(module).__name__ in hooks
    ]
    logits = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    for handle in handles:
        handle.remove()
    return Trace(logits, depths, torch.stack(margins).amin(0).numpy())


def _logistic(x):
    return 1 / (1 + np.exp(-x))


class Drafter:
    """DSpark from llama.cpp's form of its file, in double precision."""

    def __init__(self, path, target):
        self.keys = {k.removeprefix("dflash."): v for k, v in gguf_files.metadata(path).items()}
        self.weights = {
            name.removesuffix(".weight"): values.astype(float)
            for name, values in gguf_files.weights(path).items()
        }
        self.embedding = target.model.embed_tokens.weight.detach().numpy()
        self.head = target.lm_head.weight.detach().numpy()

    def score(self, depths, anchor, drafts):
        """Each draft's logits and confidence given the ones before it, and the routers' margin."""
        w, keys = self.weights, self.keys
        aux_hidden = np.hstack([depths[depth] for depth in keys["target_layers"]])
        context = self._rms(aux_hidden @ w["fc"].T) * w["enc.output_norm"]
        block = [anchor] + [keys["tokenizer.ggml.mask_token_id"]] * (keys["block_size"] - 1)
        streams, margins = np.repeat(self.embedding[block][:, None], 4, axis=1).astype(float), []
        for layer in range(keys["block_count"]):
            own = {name.removeprefix(f"blk.{layer}."): values for name, values in w.items()}
            x, leave = self._enter(own, "hc_attn", streams)
            streams = leave(self._attend(own, self._rms(x) * own["attn_norm"], context))
            x, leave = self._enter(own, "hc_ffn", streams)
            streams = leave(self._mix(own, self._rms(x) * own["ffn_norm"], layer, margins))
        merged = self._enter(w, "output_hc", streams)[0][: len(drafts)]
        before = w["markov_w1"][[anchor, *drafts[:-1]]]
        logits = (self._rms(merged) * w["output_norm"]) @ self.head.T + before @ w["markov_w2"].T
        return logits, _logistic(np.hstack([merged, before]) @ w["conf_proj"][0]), min(margins)

    def _rms(self, x):
        epsilon = self.keys["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)

    def _enter(self, w, stem, streams):
        epsilon = self.keys["hyper_connection.epsilon"]
        m = self._rms(streams.reshape(len(streams), -1)) @ w[f"{stem}_fn"].T
        scale = w[f"{stem}_scale"]
        m = m * np.repeat(scale, [4, 4, 16][: len(scale)]) + w[f"{stem}_base"]

        def leave(y):
            flows = np.exp(m[:, 8:]).reshape(-1, 4, 4)
            flows = flows / flows.sum(2, keepdims=True) + epsilon
            for axis in ([2, 1] * self.keys["hyper_connection.sinkhorn_iterations"])[1:]:
                flows /= flows.sum(axis, keepdims=True) + epsilon
            return 2 * _logistic(m[:, 4:8, None]) * y[:, None] + flows.swapaxes(1, 2) @ streams

        return np.einsum("rs,rsd->rd", _logistic(m[:, :4]) + epsilon, streams), leave

    def _rotate(self, x, positions):
        """The last axis but one is that of the positions."""
        count = self.keys["rope.dimension_count"]
        rates = self.keys["rope.freq_base"] ** -(np.arange(0, count, 2) / count)
        pairs = x[..., -count:].copy().view(complex) * np.exp(1j * np.outer(positions, rates))
        return np.concatenate([x[..., :-count], pairs.view(float)], -1)

    def _attend(self, w, x, context):
        start, groups = len(context), self.keys["attention.output_group_count"]
        positions = np.arange(start + len(x))
        rows = self._rms(np.vstack([context, x]) @ w["attn_kv"].T) * w["attn_kv_a_norm"]
        rows = self._rotate(rows, positions)[
            max(start - self.keys["attention.sliding_window"], 0) :
        ]
        q = (self._rms(x @ w["attn_q_a"].T) * w["attn_q_a_norm"]) @ w["attn_q_b"].T
        q = self._rms(q.reshape(len(x), -1, rows.shape[1])).swapaxes(0, 1)
        weights = np.exp(self._rotate(q, positions[start:]) @ rows.T / rows.shape[1] ** 0.5)
        weights /= weights.sum(-1, keepdims=True) + np.exp(w["attn_sinks"])[:, None, None]
        heads = self._rotate(weights @ rows, -positions[start:]).swapaxes(0, 1)
        down = w["attn_output_a"].reshape(groups, self.keys["attention.output_lora_rank"], -1)
        grouped = np.einsum("rgi,goi->rgo", heads.reshape(len(x), groups, -1), down)
        return grouped.reshape(len(x), -1) @ w["attn_output_b"].T

    def _mix(self, w, x, layer, margins):
        limit, used = self.keys["swiglu_clamp_exp"][layer], self.keys["expert_used_count"]

        def expert(row, kind, index=...):
            gate, up, down = (w[f"ffn_{part}_{kind}"][index] for part in ("gate", "up", "down"))
            gated = np.minimum(gate @ row, limit)
            return down @ (gated * _logistic(gated) * np.clip(up @ row, -limit, limit))

        results = []
        for row in x:
            scores = np.sqrt(np.log1p(np.exp(w["ffn_gate_inp"] @ row)))
            merits = scores + w["exp_probs_b.bias"]
            order = np.argsort(-merits)
            margins.append(merits[order[used - 1]] - merits[order[used]])
            shares = self.keys["expert_weights_scale"] * scores / scores[order[:used]].sum()
            routed = sum(shares[index] * expert(row, "exps", index) for index in order[:used])
            results.append(routed + expert(row, "shexp"))
        return np.array(results)
