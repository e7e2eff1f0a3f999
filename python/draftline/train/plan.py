"""Chooses the drafter's architecture and mask token, or reads them and its weights from --init."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from draftline import _core
from draftline.convert import heads
from draftline.convert.drafter import DrafterLayout
from draftline.convert.layout import Layout
from draftline.errors import FormatError, MismatchError, UnsupportedError
from draftline.fingerprint import FINGERPRINT_KEY, is_trained_for
from draftline.text.vocabulary import TokenType
from draftline.train.drafter import Weights
from draftline.train.generate import Tokens
from draftline.train.reader import WeightReader
from draftline.train.settings import DEFAULT_BLOCK_SIZE, DEFAULT_LAYERS, Settings
from draftline.train.target import Target

# Where the drafter reads the target's hidden states, as fractions of the target's depth.
_TARGET_LAYER_DEPTHS = (0.07, 0.35, 0.68, 0.87, 1.0)

# A target of these architectures, if it is dense, has layers that the drafter's can copy.
_PLAIN_ARCHITECTURES = ("llama", "qwen2", "qwen3")

# The key, after "dflash.", of each field of the backbone that an earlier drafter decides.
_INHERITED = {
    "layers": "block_count",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "ffn_size": "feed_forward_length",
    "context": "context_length",
    "rope_base": "rope.freq_base",
    "norm_epsilon": "attention.layer_norm_rms_epsilon",
}


def new_layout(target: Target, settings: Settings, mask_token: int) -> DrafterLayout:
    """Qwen3 layers of the target's width, which read hidden states from across its depth."""
    if mask_token >= len(target.embedding):
        raise ValueError(f"mask_token must be below {len(target.embedding)}, got {mask_token}")
    depth = target.layers
    # llama.cpp can expose the input of any layer, but not the output of the last.
    taps = {min(max(1, round(share * depth)), depth - 1) for share in _TARGET_LAYER_DEPTHS}
    backbone = Layout(
        architecture="qwen3",
        qk_norm=True,
        layers=settings.layers or DEFAULT_LAYERS,
        hidden_size=target.hidden_size,
        vocab_size=len(target.embedding),
        context=target.keys["context_length"],
        rope_base=target.keys.get("rope.freq_base", 1e4),
        norm_epsilon=1e-6,
        embedding=False,
        lm_head=False,
        **_layer_sizes(target),
    )
    return DrafterLayout(
        backbone=backbone,
        target_layers=tuple(sorted(taps)),
        block_size=settings.block_size or DEFAULT_BLOCK_SIZE,
        mask_token=mask_token,
        draft_head=_draft_head(settings, target.hidden_size),
    )


def _layer_sizes(target: Target) -> dict[str, Any]:
    """A plain target's own. For any other, the proportions of published drafters."""
    keys, width = target.keys, target.hidden_size
    if target.architecture in _PLAIN_ARCHITECTURES and not keys.get("expert_count"):
        heads, ffn_size = (int(np.max(keys[_INHERITED[name]])) for name in ("heads", "ffn_size"))
        kv_heads = int(np.max(keys.get(_INHERITED["kv_heads"], heads)))
        head_size = keys.get(_INHERITED["head_size"], width // heads)
    else:
        head_size, ffn_size = 128 if width >= 1024 else 64, 3 * width
        kv_heads = max(1, round(width / head_size / 4))
        heads = 4 * kv_heads
    return {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "ffn_size": ffn_size}


def _draft_head(settings: Settings, hidden_size: int) -> heads.DraftHead | None:
    # Published heads have rank 256, which would outweigh a small target's whole drafter.
    rank = settings.rank or min(256, 32 * max(1, hidden_size // 256))
    return {
        "dflash": None,
        "dflash2": heads.DFlash2(rank=rank, group_size=math.gcd(16, hidden_size)),
        "dspark": heads.DSpark(rank=rank),
        "domino": heads.Domino(rank=rank, gru_size=4 * rank),
    }[settings.kind]


def spare_token(
    target: Target,
    metadata: Mapping[str, Any],
    prompts: Sequence[Tokens],
    end_tokens: Collection[int],
) -> int:
    """A special token that no chat contains, and whose frozen embedding is of ordinary size."""
    special = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
    types = metadata.get("tokenizer.ggml.token_type", [])[: len(target.embedding)]
    used = {*np.unique(np.concatenate(prompts)).tolist(), *end_tokens}
    spare = [token for token, kind in enumerate(types) if kind in special and token not in used]
    if not spare:
        raise ValueError("the target has no spare special token to mask with; give mask_token")
    sizes = target.embedding.float().norm(dim=-1)
    return spare[int((sizes[spare] - sizes.median()).abs().argmin())]


def inherit(
    file: _core.GgufFile, target: Target, target_file: _core.GgufFile, settings: Settings
) -> tuple[DrafterLayout, Weights]:
    """The layout of the drafter in `file` under the head that `settings` names, and its weights.

    A weight or a setting that training would drop is an error, since the drafts would change.
    """
    keys, path = file.metadata(), file.path
    if keys.get("general.architecture") != "dflash":
        raise FormatError(f"cannot start from {path}: it is not a dflash drafter")
    try:
        fields = {field: keys[f"dflash.{key}"] for field, key in _INHERITED.items()}
        taps, block_size = tuple(keys["dflash.target_layers"]), keys["dflash.block_size"]
        mask_token = keys["tokenizer.ggml.mask_token_id"]
    except KeyError as error:
        raise FormatError(f"cannot start from {path}: it has no key {error.args[0]}") from None
    for name, theirs in (("layers", fields["layers"]), ("mask_token", mask_token)):
        if getattr(settings, name) not in (None, theirs):
            raise ValueError(f"{name} is {theirs} in {path}, and cannot be changed")
    layout, block_size = new_layout(target, settings, mask_token), settings.block_size or block_size
    stack = replace(layout.backbone, **fields)
    layout = replace(layout, backbone=stack, target_layers=taps, block_size=block_size)
    unrelated = FINGERPRINT_KEY in keys and not is_trained_for(keys, target_file)
    if unrelated or max(layout.target_layers) > target.layers:
        raise MismatchError(f"cannot start from {path}: it was trained for another target")

    refusal = f"cannot start a {settings.kind} drafter from {path}"
    reader, shapes = WeightReader(file, target.backend), layout.shapes()
    for name, info in reader.unused.items():
        if name not in shapes:
            raise UnsupportedError(f"{refusal}: it has no place for tensor {name}")
        if (shape := tuple(reversed(info.shape))) != shapes[name]:
            raise MismatchError(f"{refusal}: {name} is {shape}, and must be {shapes[name]}")
    for key, wanted in ({"dflash.sample_from_anchor": False} | layout.metadata()).items():
        if key != "dflash.block_size" and keys.pop(key, wanted) != wanted:
            raise UnsupportedError(f"{refusal}: {key} must be {wanted}")
    if unknown := {key for key in keys if key.startswith("dflash.")} - {"dflash.block_size"}:
        raise UnsupportedError(f"{refusal}: training does not support {min(unknown)}")
    backbone = replace(layout, draft_head=None).shapes()
    has_head = reader.unused.keys() - backbone.keys()
    return layout, {name: reader.float32(name) for name in (shapes if has_head else backbone)}
