"""From a prompt file to the answers that a drafter is trained and scored on."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from draftline.text.prompts import Prompt
from draftline.text.tokenizer import Tokenizer
from draftline.train.checkpoint import AnswerKey, Checkpoint
from draftline.train.generate import Answer, Generator, Tokens
from draftline.train.progress import progress, say
from draftline.train.settings import Settings
from draftline.train.target import Target
from draftline.train.team import Team

_MOST_HELD_OUT = 256


@dataclass(frozen=True)
class Corpus:
    training: list[Answer]
    held_out: list[Answer]  # greedy answers to prompts that training never sees


def encode_prompts(
    prompts: Sequence[Prompt], tokenizer: Tokenizer, settings: Settings
) -> list[Tokens]:
    """The distinct prompts that are short enough, as chat turns, in an order the seed chooses."""
    start = time.monotonic()
    texts = list({prompt.key: prompt.messages for prompt in prompts}.values())
    encoded = []
    with progress("tokenize") as report:
        for done, index in enumerate(np.random.default_rng(settings.seed).permutation(len(texts))):
            tokens = tokenizer.encode_chat(texts[index])
            if len(tokens) <= settings.max_prompt_tokens:
                encoded.append(np.array(tokens, dtype=np.int32))
            report(done / len(texts), f"{done:,} prompts")
    say(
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


def generate_answers(
    target: Target,
    prompts: Sequence[Tokens],
    end_tokens: Collection[int],
    settings: Settings,
    checkpoint: Checkpoint,
    team: Team,
) -> dict[AnswerKey, Answer]:
    """Loads the saved answers, and generates the rest as far as the time allows."""
    answers = checkpoint.load_answers(prompts)
    if answers:
        say(f"resuming with {len(answers):,} saved answers")
    if not checkpoint.training_began:
        longest = max(map(len, prompts))
        generator = Generator(target, end_tokens, settings.max_answer_tokens, longest)
        _generate(generator, prompts, answers, settings, checkpoint, team)
    return answers


def split_answers(answers: Mapping[AnswerKey, Answer], prompts: Sequence[Tokens]) -> Corpus:
    held_out = _held_out(prompts)
    # An answer of one token has nothing to draft.
    usable = [(key[1], answers[key]) for key in sorted(answers) if len(answers[key].tokens) > 1]
    corpus = Corpus(
        training=[answer for index, answer in usable if index >= held_out],
        held_out=[answer for index, answer in usable if index < held_out],
    )
    if not corpus.training or not corpus.held_out:
        raise ValueError("the target ends its answers at once, which leaves nothing to train on")
    say(
        f"corpus: {len(corpus.training):,} answers of {_tokens(corpus.training):,} tokens; "
        f"{len(corpus.held_out):,} held out"
    )
    return corpus


def _held_out(prompts: Sequence[Tokens]) -> int:
    """How many of the first prompts are held out."""
    return min(_MOST_HELD_OUT, max(1, len(prompts) // 10))


def _generate(
    generator: Generator,
    prompts: Sequence[Tokens],
    answers: dict[AnswerKey, Answer],
    settings: Settings,
    checkpoint: Checkpoint,
    team: Team,
) -> None:
    """Each process answers its share of the prompts, and all exchange them after every batch."""
    held_out = _held_out(prompts)
    wanted = held_out + settings.answers * (len(prompts) - held_out)
    training = range(held_out, len(prompts))
    numbers = range(settings.skip_answers, settings.skip_answers + settings.answers)
    rounds = [(0, range(held_out)), *((round_, training) for round_ in numbers)]
    batches = (
        (round_, batch)
        for round_, indices in rounds
        for batch in _plan(
            generator,
            prompts,
            [i for i in indices[team.rank :: team.size] if (round_, i) not in answers],
        )
    )

    def answer(round_: int, batch: list[int]) -> tuple[int, list[int], list[Answer]]:
        seed = np.random.SeedSequence([settings.seed, round_, batch[0]]).generate_state(1)[0]
        new = generator.answer([prompts[i] for i in batch], int(seed) if round_ else None)
        return round_, batch, new

    start, tokens, rate = time.monotonic(), 0, 0.0
    with progress("generate") as report:
        while len(answers) < wanted:
            if (
                len(answers) > held_out
                and team.agree(checkpoint.seconds) >= settings.generate_seconds
            ):
                break
            began, earlier = time.monotonic(), tokens
            mine = next(batches, None)
            for round_, batch, new in filter(None, team.gather(answer(*mine) if mine else None)):
                checkpoint.save_answers(round_, batch, new)
                answers.update(zip(((round_, i) for i in batch), new, strict=True))
                tokens += _tokens(new)
            rate = (tokens - earlier) / (time.monotonic() - began)
            done = max(len(answers) / wanted, checkpoint.seconds / settings.generate_seconds)
            report(done, f"{len(answers):,} answers, {rate:,.0f} tokens/s")
    say(
        f"generate: {tokens:,} tokens in {time.monotonic() - start:.1f} s "
        f"({rate:,.0f} tokens/s in the last batch); {len(answers):,} of {wanted:,} answers"
    )


def _plan(generator: Generator, prompts: Sequence[Tokens], todo: list[int]) -> Iterator[list[int]]:
    """Full batches of like length, in no order of length, as time may run out after any of them."""
    todo = sorted(todo, key=lambda index: -len(prompts[index]))
    batches = []
    while todo:
        size = generator.capacity(len(prompts[todo[0]]))
        batches.append(todo[:size])
        todo = todo[size:]
    for index in np.random.default_rng(0).permutation(len(batches)):
        yield batches[index]


def _tokens(answers: Sequence[Answer]) -> int:
    return sum(len(answer.tokens) for answer in answers)
