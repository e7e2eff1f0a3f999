"""A whole run: prompts in, drafter out."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from math import prod
from pathlib import Path

import torch

from draftline import _core
from draftline.convert.drafter import DrafterLayout
from draftline.convert.output import check_output
from draftline.convert.quant_names import parse_quant
from draftline.errors import ContextError, DeviceError
from draftline.fingerprint import fingerprint
from draftline.text.prompts import read_prompts
from draftline.text.tokenizer import Tokenizer
from draftline.train.checkpoint import Checkpoint, borrow_answers
from draftline.train.corpus import encode_prompts, generate_answers, split_answers
from draftline.train.drafter import Weights
from draftline.train.evaluate import acceptance
from draftline.train.export import SHORTLIST_KEY, commonest_tokens, read_drafter, write_drafter
from draftline.train.generate import Answer, Tokens
from draftline.train.ops import Backend, unplanned_attention
from draftline.train.plan import inherit, new_layout, spare_token
from draftline.train.progress import say
from draftline.train.settings import Settings
from draftline.train.target import Target
from draftline.train.team import join_team
from draftline.train.trainer import Trainer

_BATCH_TOKENS = {"cuda": 12288, "cpu": 1024}


def train(
    target_path: Path,
    prompts_path: Path,
    output: Path,
    settings: Settings,
    *,
    init: Path | None = None,
    answers_from: Path | None = None,
    checkpoint_folder: Path | None = None,
    quant: str = "Q8_0",
    shortlist: int = 0,
    device: str = "auto",
    compile: bool = False,
    save_seconds: float = 60.0,
) -> float:
    """Trains a drafter, or resumes its training, and writes it to `output`.

    `init` is a drafter to start from, and `answers_from` the checkpoint folder of a run whose
    answers serve this one too. `shortlist` is how many of the answers' commonest tokens the file
    lists. Returns its acceptance length on the held-out prompts, drafting from every token.
    """
    started = time.monotonic()
    quant = parse_quant(quant)
    if answers_from and settings.generate_minutes is not None:
        raise ValueError("give answers_from or generate_minutes, not both")
    if shortlist < 0:
        raise ValueError(f"shortlist must be at least 0, got {shortlist}")
    if shortlist and settings.kind != "dflash":
        raise ValueError("only a dflash drafter can have a shortlist")
    if init and not init.is_file():
        raise FileNotFoundError(f"cannot start from {init}: there is no such file")
    check_output(output, "train", inputs=(target_path, prompts_path, *([init] if init else [])))
    texts = read_prompts(prompts_path)
    backend = Backend.open(device)
    file, tokenizer = _core.GgufFile(str(target_path)), Tokenizer(target_path)
    batch_tokens = settings.batch_tokens or _BATCH_TOKENS[backend.device.type]
    with join_team(backend) as team, unplanned_attention(), _memory_errors():
        target, ends = Target(file, backend), tokenizer.end_tokens
        say(f"target: {target_path.name} on {backend.device} in {time.monotonic() - started:.1f} s")
        prompts = encode_prompts(texts, tokenizer, settings)
        _check_context(target, prompts, settings)
        if init:
            layout, given = inherit(init, target, file, settings)
            if not shortlist and SHORTLIST_KEY in _core.GgufFile(str(init)).metadata():
                say(f"warning: the shortlist of {init} is not kept; see --shortlist")
        else:
            mask_token = settings.mask_token
            if mask_token is None:
                mask_token = spare_token(target, file.metadata(), prompts, ends)
            layout, given = new_layout(target, settings, mask_token), {}
        say(
            f"drafter: {settings.kind}, {sum(map(prod, layout.shapes().values())):,} weights, "
            f"taps {list(layout.target_layers)}, mask token {layout.mask_token}"
        )

        identity = asdict(settings) | {
            "batch_tokens": batch_tokens,
            "processes": team.size,
            "target": fingerprint(file)[:16],
            "prompts": _digest(repr([prompt.key for prompt in texts]).encode()),
            "init": _digest(init.read_bytes()) if init else None,
            "answers_from": str(answers_from) if answers_from else None,
        }
        folder = checkpoint_folder or output.with_name(f"{output.name}.checkpoint")
        if answers_from:
            answers = borrow_answers(answers_from, identity, prompts)
        checkpoint = Checkpoint(folder, identity, started, team)
        if not answers_from:
            answers = generate_answers(target, prompts, ends, settings, checkpoint, team)
            torch.cuda.empty_cache()  # hands generation's KV cache back to other programs
        corpus = split_answers(answers, prompts)
        trainer = Trainer(target, layout, given, corpus, settings, checkpoint, team)
        trainer.run(backend.compiled() if compile else backend, batch_tokens, save_seconds)
        length = 0.0
        if team.leads:
            weights = trainer.drafter.weights()
            common = commonest_tokens(corpus.training, len(target.embedding), shortlist)
            write_drafter(output, layout, weights, target_path, quant, common)
            length = _score_file(output, quant, layout, weights, target, corpus.held_out)
            size = output.stat().st_size
            say(f"wrote {output}: {size:,} bytes, {checkpoint.seconds:.1f} s in all")
        return team.agree(length)


def _score_file(
    path: Path,
    quant: str,
    layout: DrafterLayout,
    weights: Weights,
    target: Target,
    held_out: Sequence[Answer],
) -> float:
    exact = acceptance(layout, weights, target, held_out)
    rounded = acceptance(layout, read_drafter(path, layout, target.backend), target, held_out)
    say(
        f"held-out acceptance: {exact.length:.3f} as trained, {rounded.length:.3f} in {quant}, "
        f"over {exact.tokens:,} tokens"
    )
    return rounded.length


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DeviceError("the GPU ran out of memory; free some, or lower batch_tokens") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _check_context(target: Target, prompts: Sequence[Tokens], settings: Settings) -> None:
    longest = max(map(len, prompts))
    if longest + settings.max_answer_tokens > target.context_length:
        raise ContextError(
            f"a prompt of {longest} tokens and an answer of {settings.max_answer_tokens} "
            f"exceed the target's context of {target.context_length}"
        )
