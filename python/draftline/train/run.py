"""A whole training run: checks the arguments, generates answers, trains and writes the file."""

import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from math import prod
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from draftline import _core
from draftline.convert.output import check_output, is_private
from draftline.convert.quant_names import parse_quant
from draftline.errors import ContextError, DeviceError
from draftline.fingerprint import fingerprint
from draftline.hub.cache import display_name
from draftline.text.prompts import read_prompts
from draftline.text.tokenizer import Tokenizer
from draftline.train.checkpoint import (
    Checkpoint,
    borrow_answers,
    has_literal_messages,
    unproven_answers,
)
from draftline.train.corpus import check_pairing, encode_prompts, generate_answers, split_answers
from draftline.train.evaluate import acceptance
from draftline.train.export import choose_shortlist, read_drafter, write_drafter
from draftline.train.ops import Backend
from draftline.train.plan import inherit, new_layout, spare_token
from draftline.train.process_group import init_process_group, select_gpu
from draftline.train.progress import log
from draftline.train.settings import Settings
from draftline.train.target import Target
from draftline.train.trainer import Trainer

_BATCH_TOKENS = {"cuda": 12288, "cpu": 1024}
# Leaves out cuDNN's attention, which stops to build a plan for every new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    shortlist: int | None = None,
    device: str = "auto",
    compile: bool = False,
    force: bool = False,
    save_seconds: float = 60.0,
) -> None:
    """Trains a drafter, or resumes its training, and writes it to `output`.

    `init` is a drafter to start from, and `answers_from` the checkpoint folder of a run whose
    answers serve this one too. `shortlist` is the size of the file's reduced draft vocabulary,
    by default that of `init`.
    """
    started = time.monotonic()
    quant = parse_quant(quant)
    if answers_from and settings.generate_minutes is not None:
        raise ValueError("give answers_from or generate_minutes, not both")
    if shortlist and shortlist < 0:
        raise ValueError(f"shortlist must be at least 0, got {shortlist}")
    if shortlist and settings.kind != "dflash":
        raise ValueError("only a dflash drafter can have a shortlist")
    check_output(output, "train", [target_path, prompts_path, *filter(None, [init])], force=force)
    texts = read_prompts(prompts_path)
    if device != "cpu":
        select_gpu()
    backend = Backend.open(device)
    # Each file is opened once, since its path may name another by the end of a long run.
    file, init_file = _core.GgufFile(target_path), _core.GgufFile(init) if init else None
    tokenizer = Tokenizer(file.metadata(), name=target_path.name)
    folder = checkpoint_folder or output.with_name(f"{output.name}.checkpoint")
    # Both what is saved and what is learnt give away the prompts and the target.
    private = partial(is_private, prompts_path.parent, [prompts_path, target_path])
    hide_output, mode = private(output), 0o700 if private(folder) else 0o777
    literal = has_literal_messages(answers_from or folder)
    batch_tokens = settings.batch_tokens or _BATCH_TOKENS[backend.device.type]
    with (
        init_process_group(backend) as group,
        sdpa_kernel(_ATTENTION),
        _memory_errors(),
        ExitStack() as closing,
    ):
        target, ends = Target(file, backend), tokenizer.end_tokens
        closing.enter_context(target.model)
        seconds = time.monotonic() - started
        log(f"target: {display_name(target_path)} on {backend.device} in {seconds:.1f} s")
        prompts = encode_prompts(texts, tokenizer, settings, literal)
        if (longest := max(map(len, prompts))) + settings.max_answer_tokens > target.model.context:
            raise ContextError(
                f"a prompt of {longest} tokens and an answer of {settings.max_answer_tokens} "
                f"exceed the target's context of {target.model.context}"
            )
        if init_file:
            layout, given = inherit(init_file, target, file, settings)
        else:
            if (mask_token := settings.mask_token) is None:
                mask_token = spare_token(target, file.metadata(), prompts, ends)
            layout, given = new_layout(target, settings, mask_token), {}
        log(
            f"drafter: {settings.kind}, {sum(map(prod, layout.shapes().values())):,} weights, "
            f"target layers {list(layout.target_layers)}, mask token {layout.mask_token}"
        )

        identity = asdict(settings) | {
            "batch_tokens": batch_tokens,
            "processes": group.world_size,
            "target": fingerprint(file)[:16],
            "target_weights": _model_digest(file),
            "literal": literal,
            "prompts": _digest(repr([prompt.key for prompt in texts]).encode()),
            "prompt_tokens": _digest(repr([prompt.tolist() for prompt in prompts]).encode()),
            "init": _digest(init.read_bytes()) if init else None,
            "answers_from": str(answers_from) if answers_from else None,
        }
        source = answers_from or folder
        check_pairing(target, unproven_answers(source, identity, prompts), source)
        if answers_from:
            answers = borrow_answers(answers_from, identity, prompts)
        checkpoint = Checkpoint(folder, identity, started, group, mode)
        if not answers_from:
            answers = generate_answers(target, prompts, settings, checkpoint, group)
        corpus = split_answers(answers, prompts)
        trainer = Trainer(target, layout, given, corpus, settings, checkpoint, group)
        trainer.run(backend.compiled() if compile else backend, batch_tokens, save_seconds)
        if group.is_main:
            weights = trainer.drafter.weights()
            listed = choose_shortlist(corpus.training, layout, shortlist, init_file)
            write_drafter(output, layout, weights, file, quant, listed, init_file, hide_output)
            trained = acceptance(layout, weights, target, corpus.held_out)
            rounded = read_drafter(output, layout, backend)
            written = acceptance(layout, rounded, target, corpus.held_out)
            scores = f"{trained.length:.3f} as trained, {written.length:.3f} in {quant}"
            log(f"held-out acceptance: {scores}, over {trained.tokens:,} tokens")
            log(f"wrote {output}: {output.stat().st_size:,} B, {checkpoint.seconds:.1f} s in all")
        group.all_gather(None)  # a barrier: the other ranks wait for the file


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DeviceError("the GPU ran out of memory; free some, or lower batch_tokens") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _model_digest(file: _core.GgufFile) -> str:
    """Covers all that decides a target's answers: its weights, hyperparameters and tokenizer."""
    keys = sorted(item for item in file.metadata().items() if not item[0].startswith("general."))
    names = sorted(info.name for info in file.tensors())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        tensors = list(pool.map(lambda name: (name, _digest(file.tensor_bytes(name))), names))
    return _digest(ascii((keys, tensors)).encode())
