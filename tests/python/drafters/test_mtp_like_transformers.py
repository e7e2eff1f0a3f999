"""Converted MTP heads draft what transformers' MtpLayer and Gemma4AssistantForCausalLM do."""

import numpy as np
import pytest

from draftline import _core
from support import models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support import checkpoints  # noqa: E402 (it imports torch)

DRAFTS = 3
# The names of MtpLayer's modules, and of the published checkpoints'.
MTP_NAMES = {
    "mtp_block": "layers.0",
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
}


def check_over_many_steps(model, reference, tolerance):
    """`reference(tokens, inputs)` gives the logits after the anchor, then after each draft."""
    session = model.session(draft_tokens=DRAFTS)
    tokens, accepted = models.random_ids(5, checkpoints.VOCABULARY), np.zeros(DRAFTS)
    for length in (6, 20, 63, 64, 140):  # before a window fills, around a page's edge, and later
        # At a high temperature the shared noise decides, so even random drafts are often kept.
        reply = session.generate(tokens, max_tokens=length - len(tokens), temperature=6, seed=1)
        accepted[: len(reply.stats.accepted)] += reply.stats.accepted
        tokens, anchor = session.tokens, length
        proposal = session.native.propose(anchor)
        with torch.no_grad():
            expected = reference(torch.tensor([tokens]), [anchor, *proposal.tokens[:-1]])
        logits = proposal.logits.reshape(DRAFTS, -1)
        assert models.error(logits, torch.stack(expected).numpy()) < tolerance, length
        assert proposal.tokens == logits.argmax(axis=1).tolist()
    assert accepted[0] > accepted[1] > accepted[2] > 0


@pytest.mark.parametrize("variant", ["qwen35", "qwen35moe"])
def test_qwen35(load, tmp_path, tolerance, variant):
    # Every expert is chosen, since rounding could decide a near-tie between two the other way.
    target = checkpoints.build_target(variant, mtp_num_hidden_layers=1, num_experts_per_tok=5)
    folder = checkpoints.save(target, tmp_path / "model")
    assert not _core.has_mtp_head(checkpoints.converted(folder))  # the key alone is no head

    kinds = type(target.model.layers[0]), type(target.model.norm)
    index = target.config.layer_types.index("full_attention")
    layer = transformers.modeling_layers.MtpLayer(target.config, *kinds, index)
    checkpoints.randomize(layer, seed=5)
    renamed = {}
    for name, value in layer.named_parameters():
        module, _, rest = name.partition(".")
        renamed[f"mtp.{MTP_NAMES[module]}.{rest}"] = value.detach()
    path = checkpoints.converted(checkpoints.edit_weights(folder, renamed))

    def reference(tokens, inputs):
        """Recomputes the whole sequence for each draft. Position 0 has a hidden state of zeros."""
        hidden = target.model(tokens).last_hidden_state
        hidden, logits = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], dim=1), []
        for token in inputs:
            tokens = torch.cat([tokens, torch.tensor([[token]])], dim=1)
            embedded, positions = target.model.embed_tokens(tokens), torch.arange(tokens.shape[1])
            mask = torch.full((len(positions),) * 2, -torch.inf).triu(1)[None, None]
            rope = target.model.rotary_emb(embedded, positions.expand(3, 1, -1))
            output = layer(embedded, hidden, rope, mask, positions[None], None)[:, -1:]
            hidden = torch.cat([hidden, output], dim=1)
            logits.append(target.lm_head(output)[0, 0])
        return logits

    check_over_many_steps(load(path, "mtp"), reference, tolerance)


@pytest.mark.parametrize("variant", ["gemma4", "gemma4-e2b"])
def test_gemma4(load, tmp_path, tolerance, variant):
    target = checkpoints.build_target(variant)
    stack = {"hidden_size": 64, "num_attention_heads": 12, "final_logit_softcapping": None}
    stack |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    stack |= {"use_double_wide_mlp": False, "num_kv_shared_layers": 0}
    config = transformers.Gemma4AssistantConfig(
        text_config=checkpoints.build_config(variant, **stack),
        backbone_hidden_size=checkpoints.WIDTH,
    )
    assistant = checkpoints.randomize(transformers.Gemma4AssistantForCausalLM(config), seed=5)

    def reference(tokens, inputs):
        output = target.model(tokens, return_shared_kv_states=True, use_cache=False)
        hidden, states, logits = output.last_hidden_state[:, -1:], dict(output.shared_kv_states), []
        seen = target.config.sliding_window - 1  # the anchor's window, less the anchor
        states["sliding_attention"] = tuple(x[:, :, -seen:] for x in states["sliding_attention"])
        for token in inputs:
            embedded = target.model.embed_tokens(torch.tensor([[token]]))
            step = assistant(
                inputs_embeds=torch.cat([embedded, hidden], dim=-1),
                position_ids=torch.tensor([[tokens.shape[1]]]),
                shared_kv_states=states,
            )
            hidden = step.last_hidden_state
            logits.append(step.logits[0, 0])
        return logits

    paths = (
        checkpoints.converted(checkpoints.save(model, tmp_path / name))
        for name, model in (("target", target), ("assistant", assistant))
    )
    check_over_many_steps(load(*paths), reference, tolerance)
