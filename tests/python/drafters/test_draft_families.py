"""Drafters for Gemma 4 and Qwen3.5 targets draft what their references draft."""

import pytest

from support import models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("dflash.model")

from transformers.models.gemma4 import modeling_gemma4  # noqa: E402

from support import checkpoints, heads  # noqa: E402 (they import torch)

pytestmark = pytest.mark.usefixtures("private_cache")


class Gemma4DSpark(heads.DSpark):
    """DSpark's head on transformers' own Gemma 4 layers, with DeepSpec's config."""

    def __init__(self, config, **overrides):
        super().__init__(config)
        self.layers = checkpoints.build_target(
            "gemma4", num_hidden_layers=2, layer_types=["full_attention"] * 2, **overrides
        ).model.layers
        gemma = self.layers[0].config
        gemma.update({"architectures": ["Gemma4DSparkModel"], "block_size": config.block_size})
        gemma.update(config.dflash_config | {"dflash_config": {}})
        self.config, self.rotary_emb = gemma, modeling_gemma4.Gemma4TextRotaryEmbedding(gemma)

    def forward(self, target_hidden, noise_embedding, position_ids):
        context = self.hidden_norm(self.fc(target_hidden))
        length, rows = context.shape[1], position_ids.shape[1]
        x = torch.cat([context, noise_embedding], 1)

        def show_context(module, inputs, normed):
            return torch.cat([context, normed[:, length:]], 1)

        for layer in self.layers:
            with layer.input_layernorm.register_forward_hook(show_context):
                x = layer(
                    x,
                    shared_kv_states={},
                    position_embeddings=self.rotary_emb(x, position_ids, "full_attention"),
                    attention_mask=torch.zeros(1, 1, rows, rows),
                )
        return self.norm(x[:, length:])


def gemma4_dspark(**overrides):
    qwen = heads.dspark()
    drafter = Gemma4DSpark(qwen.config, **overrides)
    others = {name: value for name, value in qwen.state_dict().items() if "layers." not in name}
    assert not drafter.load_state_dict(others, strict=False).unexpected_keys
    return drafter.eval()


@pytest.fixture
def follow(load, tmp_path):
    """Yields the tokens, an anchor and the proposal, as drafted replies grow past every window."""

    def follow(target, drafter):
        files = checkpoints.save(target, tmp_path / "t"), checkpoints.save(drafter, tmp_path / "d")
        session = load(*files).session(draft_tokens=7)
        tokens, kept = models.random_ids(5, checkpoints.VOCABULARY), 0
        for length in (6, 30, 62, 129, 260):
            # At a high temperature the shared noise decides, so even random drafts are kept.
            reply = session.generate(tokens, max_tokens=length - len(tokens), temperature=8, seed=1)
            tokens, anchor = session.tokens, length % checkpoints.VOCABULARY
            kept += sum(reply.stats.accepted)
            yield tokens, anchor, session.native.propose(anchor)
        assert kept > 15

    return follow


# The embedding module of a Gemma 4 target scales its rows by itself, as the drafter's file must.
@pytest.mark.parametrize("variant", ["gemma4", "gemma4-e2b", "qwen35"])
def test_dflash(follow, tolerance, variant):
    target = checkpoints.build_target(variant)
    drafter = checkpoints.build_drafter(
        target,
        dflash_config={"final_logit_softcapping": 3.0, "target_layer_ids": [0, 1, 2]},
        use_sliding_window=True,
        sliding_window=40,
        layer_types=["sliding_attention", "full_attention"],
    )
    for tokens, anchor, proposal in follow(target, drafter):
        with torch.no_grad():
            hidden = heads.block_states(target, drafter, tokens, anchor)
            expected = drafter.compute_logits(hidden[0, 1:], target.lm_head).numpy()
        logits = proposal.logits.reshape(expected.shape)
        assert models.error(logits, expected) < tolerance, f"after {len(tokens)} tokens"
        assert proposal.tokens == logits.argmax(axis=1).tolist()


@pytest.mark.parametrize(
    "config",
    [
        {"global_head_dim": 512, "num_global_key_value_heads": 1, "final_logit_softcapping": None},
        {"attention_k_eq_v": False},
    ],
)
def test_dspark_with_gemma4_layers(follow, tolerance, config):
    target, drafter = checkpoints.build_target("gemma4"), gemma4_dspark(**config)
    for tokens, anchor, proposal in follow(target, drafter):
        expected = heads.score(target, drafter, tokens, anchor, proposal.tokens)
        logits = proposal.logits.reshape(expected.logits.shape)
        assert models.error(logits, expected.logits.numpy()) < tolerance, f"after {len(tokens)}"
        assert proposal.tokens == logits.argmax(axis=1).tolist()
        assert proposal.confidence == pytest.approx(expected.confidence, abs=tolerance)
