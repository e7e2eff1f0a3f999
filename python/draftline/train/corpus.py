"""Tokenizes prompts, has the target answer them, and splits off a held-out set."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from draftline.errors import MismatchError
from draftline.model import Model
from draftline.text.prompts import Prompt
from draftline.text.tokenizer import Tokenizer
from draftline.train.checkpoint import Answers, Checkpoint
from draftline.train.generate import Answer, Tokens, answer_together, distance
from draftline.train.process_group import ProcessGroup
from draftline.train.progress import log, progress
from draftline.train.settings import Settings
from draftline.train.target import Target

_MOST_HELD_OUT = 256
_BATCH_PROMPTS = {"cuda": 1024, "cpu": 64}  # that are answered and saved together
_CHECKED_ANSWERS = 16
# For SmolLM2-135M, other rounding gave distances of up to 0.04, and other prompts 0.35 or more.
_MOST_DISTANCE = 0.2


class Corpus(NamedTuple):
    training: list[Answer]
    held_out: list[Answer]  # greedy answers to prompts that training never sees


def encode_prompts(
    prompts: Sequence[Prompt], tokenizer: Tokenizer, settings: Settings, literal: bool
) -> list[Tokens]:
    """The distinct prompts that are short enough, as chat turns, in an order the seed chooses."""
    start = time.monotonic()
    texts = list({prompt.key: prompt.messages for prompt in prompts}.values())
    encoded = []
    with progress("tokenize") as report:
        for done, index in enumerate(np.random.default_rng(settings.seed).permutation(len(texts))):
            tokens = tokenizer.encode_chat(texts[index], literal_messages=literal)
            if len(tokens) <= settings.max_prompt_tokens:
                encoded.append(np.array(tokens, dtype=np.int32))
            report(done / len(texts), f"{done:,} prompts")
    log(
        f"prompts: {len(encoded):,} in {time.monotonic() - start:.1f} s; skipped "
        f"{len(texts) - len(encoded):,} over {settings.max_prompt_tokens} tokens "
        f"and {len(prompts) - len(texts):,} repeated"
    )
    if len(encoded) < 2:
        raise ValueError(
            f"training needs two different prompts of at most {settings.max_prompt_tokens} tokens, "
            f"one of them to hold out; found {len(encoded)}"
        )
    return encoded


def split_answers(answers: Answers, prompts: Sequence[Tokens]) -> Corpus:
    first_training = _held_out(prompts)
    # An answer of one token has nothing to draft.
    usable = [(key[1], answers[key]) for key in sorted(answers) if len(answers[key].tokens) > 1]
    training = [each for index, each in usable if index >= first_training]
    held_out = [each for index, each in usable if index < first_training]
    if not training or not held_out:
        raise ValueError("the target ends its answers at once, which leaves nothing to train on")
    log(
        f"corpus: {len(training):,} answers, {_tokens(training):,} tokens; {len(held_out)} held out"
    )
    return Corpus(training, held_out)


def _held_out(prompts: Sequence[Tokens]) -> int:
    """How many of the first prompts are held out."""
    return min(_MOST_HELD_OUT, max(1, len(prompts) // 10))


def generate_answers(
    target: Target,
    prompts: Sequence[Tokens],
    settings: Settings,
    checkpoint: Checkpoint,
    group: ProcessGroup,
) -> Answers:
    """Loads the saved answers, and generates the rest as far as the time allows.

    Each rank answers its shard of the prompts, with an all-gather after every batch.
    """
    if answers := checkpoint.load_answers(prompts):
        log(f"resuming with {len(answers):,} saved answers")
    if checkpoint.training_began:
        return answers
    held_out = _held_out(prompts)
    wanted = held_out + settings.answers * (len(prompts) - held_out)
    training = range(held_out, len(prompts))
    numbers = range(settings.skip_answers, settings.skip_answers + settings.answers)
    rounds = [(0, range(held_out)), *((round_, training) for round_ in numbers)]

    def my_batches(models: list[Model]) -> Iterator[tuple[int, list[int], list[Answer]]]:
        size = _BATCH_PROMPTS[target.model.device] * len(models)
        for round_, indices in rounds:
            todo = [
                i for i in indices[group.rank :: group.world_size] if (round_, i) not in answers
            ]
            for batch in (todo[start : start + size] for start in range(0, len(todo), size)):
                entropy = (np.random.SeedSequence([settings.seed, round_, i]) for i in batch)
                seeds = [int(each.generate_state(1)[0]) for each in entropy] if round_ else None
                texts = [prompts[i] for i in batch]
                yield (
                    round_,
                    batch,
                    answer_together(models, texts, settings.max_answer_tokens, seeds),
                )

    start, tokens, limit = time.monotonic(), 0, settings.generate_seconds
    with target.copies() as models, progress("generate") as report:
        batches = my_batches(models)
        while len(answers) < wanted:
            if len(answers) > held_out and group.broadcast(checkpoint.seconds) >= limit:
                break
            for round_, batch, new in filter(None, group.all_gather(next(batches, None))):
                checkpoint.save_answers(round_, batch, new)
                answers.update(zip(((round_, i) for i in batch), new, strict=True))
                tokens += _tokens(new)
            done = max(len(answers) / wanted, checkpoint.seconds / limit)
            rate = tokens / (time.monotonic() - start)
            report(done, f"{len(answers):,} answers, {rate:,.0f} tokens/s")
    seconds = time.monotonic() - start
    log(f"generate: {tokens:,} tokens in {seconds:.1f} s; {len(answers):,} of {wanted:,} answers")
    return answers


def check_pairing(target: Target, answers: Answers, folder: Path) -> None:
    """Refuses saved answers that the target would not give to the prompts that they now go with.

    A prompt that is now tokenized otherwise may be skipped or no longer, which renumbers all later
    ones. So the sample is spread over the prompts, and ends with the last.
    """
    keys = sorted(answers, key=lambda key: key[1], reverse=True)
    for key in keys[:: max(1, len(keys) // _CHECKED_ANSWERS)]:
        if distance(target.model, answers[key]) > _MOST_DISTANCE:
            raise MismatchError(
                f"the answers in {folder} are not this target's to these prompts: the prompts are "
                "now tokenized otherwise, or the weights differ. Delete the folder to start again."
            )


def _tokens(answers: Sequence[Answer]) -> int:
    return sum(len(each.tokens) for each in answers)
