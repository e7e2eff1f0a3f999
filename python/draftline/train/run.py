"""A whole run: prompts in, drafter out."""

import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from draftline import _core
from draftline.errors import ContextError, DeviceError
from draftline.files.fingerprint import fingerprint
from draftline.files.prompts import read_prompts
from draftline.text.tokenizer import Tokenizer
from draftline.text.vocabulary import TokenType
from draftline.train.backbone import drafter_layout
from draftline.train.checkpoint import Checkpoint
from draftline.train.corpus import build_corpus, encode_prompts
from draftline.train.evaluate import acceptance
from draftline.train.export import read_drafter, write_drafter
from draftline.train.generate import Tokens
from draftline.train.ops import Backend, unplanned_attention
from draftline.train.progress import say
from draftline.train.settings import Settings
from draftline.train.target import Target
from draftline.train.trainer import Trainer

_BATCH_TOKENS = {"cuda": 12288, "cpu": 1024}


def train(
    target_path: Path,
    prompts_path: Path,
    output: Path,
    settings: Settings,
    *,
    checkpoint_folder: Path | None = None,
    device: str = "auto",
    compile: bool = False,
    save_seconds: float = 60.0,
) -> float:
    """Trains a DFlash drafter, or resumes its training, and writes it to `output`.

    Returns the file's acceptance length on the held-out prompts.
    """
    started = time.monotonic()
    _check_output(output, inputs=(target_path, prompts_path))
    texts = read_prompts(prompts_path)
    backend = Backend.open(device)
    file, tokenizer = _core.GgufFile(str(target_path)), Tokenizer(target_path)
    batch_tokens = settings.batch_tokens or _BATCH_TOKENS[backend.device.type]
    try:
        target = Target(file, backend)
        say(f"target: {target_path.name} on {backend.device} in {time.monotonic() - started:.1f} s")
        prompts = encode_prompts(texts, tokenizer, settings)
        _check_context(target, prompts, settings)
        mask_token = settings.mask_token
        if mask_token is None:
            mask_token = _spare_token(target, file.metadata(), prompts, tokenizer.end_tokens)
        elif mask_token >= len(target.embedding):
            raise ValueError(f"mask_token must be below {len(target.embedding)}, got {mask_token}")
        layout = drafter_layout(target, settings.layers, settings.block_size, mask_token)
        count = sum(int(np.prod(shape)) for shape in layout.shapes().values())
        say(f"drafter: {count:,} weights, taps {list(layout.taps)}, mask token {mask_token}")

        identity = asdict(settings) | {
            "batch_tokens": batch_tokens,
            "target": fingerprint(file)[:16],
            "prompts": hashlib.sha256(repr([p.text for p in texts]).encode()).hexdigest()[:16],
        }
        folder = checkpoint_folder or output.with_name(f"{output.name}.checkpoint")
        checkpoint = Checkpoint(folder, identity, started)
        with unplanned_attention():
            corpus = build_corpus(target, prompts, tokenizer.end_tokens, settings, checkpoint)
            torch.cuda.empty_cache()  # hands generation's KV cache back to other programs
            trainer = Trainer(target, layout, corpus, settings, checkpoint)
            trainer.run(backend.compiled() if compile else backend, batch_tokens, save_seconds)
            weights = trainer.drafter.weights()
            write_drafter(output, layout, weights, target_path)
            exact = acceptance(layout, weights, target, corpus.held_out)
            stored = read_drafter(output, layout, backend)
            rounded = acceptance(layout, stored, target, corpus.held_out)
    except torch.OutOfMemoryError as error:
        raise DeviceError("the GPU ran out of memory; free some, or lower batch_tokens") from error
    say(
        f"held-out acceptance: {exact.length:.3f} as trained, {rounded.length:.3f} in Q8_0, "
        f"over {exact.tokens:,} tokens"
    )
    say(f"wrote {output}: {output.stat().st_size:,} bytes, {checkpoint.seconds:.1f} s in all")
    return rounded.length


def _check_output(output: Path, inputs: Sequence[Path]) -> None:
    """Finds now what would otherwise fail, or do harm, only when training is over."""
    if not output.parent.is_dir():
        raise FileNotFoundError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_dir():
        raise ValueError(f"cannot write {output}: it is a folder")
    if output.resolve() in (path.resolve() for path in inputs):
        raise ValueError(f"cannot write {output}: it is one of the inputs")


def _check_context(target: Target, prompts: Sequence[Tokens], settings: Settings) -> None:
    longest = max(map(len, prompts))
    if longest + settings.max_answer_tokens > target.context_length:
        raise ContextError(
            f"a prompt of {longest} tokens and an answer of {settings.max_answer_tokens} "
            f"exceed the target's context of {target.context_length}"
        )


def _spare_token(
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
