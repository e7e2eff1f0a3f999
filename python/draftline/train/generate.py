"""Batched decoding of the target in PyTorch, which records its top-k distribution per token."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from draftline.train.ops import attend, attention_bias, rms_norm
from draftline.train.target import Target

Tokens = npt.NDArray[np.int32]

# The teacher is sharpened, because a draft counts only if it is the target's first choice. At this
# temperature a few candidates hold nearly all of the probability.
TEACHER_TEMPERATURE = 0.5
TEACHER_CANDIDATES = 8

# A sampled answer samples only its first tokens and a fraction of the rest. That reaches new text,
# while most blocks remain the greedy continuations that the drafter must predict.
_SAMPLED_PREFIX = 6
_SAMPLED_FRACTION = 0.1

_STEPS_PER_SYNC = 8
_PREFILL_TOKENS = 32768
_MAX_ROWS = 8192
_VOCABULARY_CHUNK = 128


@dataclass(frozen=True)
class Answer:
    """A prompt's continuation, up to and including its end token."""

    prompt: Tokens
    tokens: Tokens
    candidates: Tokens  # [tokens, candidates]: the target's top-k at each token, best first
    probabilities: npt.NDArray[np.float16]  # theirs, at the teacher's temperature

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)


class Generator:
    """Decodes batches of prompts in one KV cache, which is allocated once.

    Prompts are padded on the right and all answers start in the same cache column, so a step writes
    one column; each row masks its own gap and keeps its own position.
    """

    def __init__(
        self, target: Target, end_tokens: Collection[int], max_tokens: int, longest_prompt: int
    ) -> None:
        self._target, self._backend, self._max_tokens = target, target.backend, max_tokens
        device = self._backend.device
        self._is_end = torch.zeros(len(target.head), dtype=torch.bool, device=device)
        self._is_end[list(end_tokens)] = True
        budget = int(0.6 * torch.cuda.mem_get_info()[0]) if self._backend.is_gpu else 2**30
        self._slot_values = len(target.layers) * 2 * target.kv_heads * target.head_size
        columns = self._columns(longest_prompt)
        slots = budget // (self._slot_values * self._backend.dtype.itemsize)
        self._slots = min(max(slots, columns), _MAX_ROWS * columns)
        self._kv_cache = target.head.new_empty(self._slots * self._slot_values)

    def _columns(self, prompt_length: int) -> int:
        # Fused attention copies a bias whose rows are not aligned.
        return -(-(prompt_length + self._max_tokens) // 16) * 16

    def capacity(self, prompt_length: int) -> int:
        """How many prompts of up to this length fit in a batch."""
        return min(self._slots // self._columns(prompt_length), _MAX_ROWS)

    @torch.no_grad()
    def answer(self, prompts: Sequence[Tokens], seed: int | None) -> list[Answer]:
        """Answers a batch: greedily, or with some tokens sampled if there is a seed."""
        device, count = self._backend.device, len(prompts)
        random = None if seed is None else torch.Generator(device).manual_seed(seed)
        rows, residual = self._prefill(prompts)
        shape = (count, self._max_tokens, TEACHER_CANDIDATES)
        tokens = torch.zeros(shape[:2], dtype=torch.int32, device=device)
        candidates = torch.zeros(shape, dtype=torch.int32, device=device)
        probabilities = torch.zeros(shape, dtype=torch.float16, device=device)
        lengths = torch.zeros(count, dtype=torch.int64, device=device)

        for step in range(self._max_tokens):
            logits, ids = self._top_candidates(residual)
            chosen = ids[:, 0] if random is None else _sample(logits, ids, step, random)
            tokens[rows.prompt, step] = chosen.int()
            candidates[rows.prompt, step] = ids.int()
            probabilities[rows.prompt, step] = (logits / TEACHER_TEMPERATURE).softmax(-1).half()
            lengths.index_add_(0, rows.prompt, rows.running.long())
            rows.running &= ~self._is_end[chosen]
            if (step + 1) % _STEPS_PER_SYNC == 0:
                chosen = chosen[rows.drop_finished()]
            if len(chosen) == 0 or step + 1 == self._max_tokens:
                break
            residual = self._decode(rows, chosen)

        kept = torch.arange(self._max_tokens, device=device) < lengths[:, None]
        cuts = lengths.cumsum(0)[:-1].tolist()
        fields = (
            np.split(x[kept].cpu().numpy(), cuts) for x in (tokens, candidates, probabilities)
        )
        return [Answer(*parts) for parts in zip(prompts, *fields, strict=True)]

    def _prefill(self, prompts: Sequence[Tokens]) -> tuple["_DecodeBatch", Tensor]:
        """Fills the cache, and returns the final residual stream at each prompt's last token."""
        target, device, count = self._target, self._backend.device, len(prompts)
        longest = max(map(len, prompts))
        columns = self._columns(longest)
        padded = np.zeros((count, longest), dtype=np.int64)
        for row, prompt in zip(padded, prompts, strict=True):
            row[: len(prompt)] = prompt
        tokens = self._backend.upload(padded)
        lengths = self._backend.upload(np.array([len(prompt) for prompt in prompts]))
        cache = self._kv_cache[: count * columns * self._slot_values].view(
            len(target.layers), 2, count, target.kv_heads, columns, target.head_size
        )
        last = []
        chunk = max(1, _PREFILL_TOKENS // longest)
        for start in range(0, count, chunk):
            part = slice(start, start + chunk)
            *_, x = target.prefill(tokens[part], self._backend, cache[:, :, part])
            last.append(x[torch.arange(0, len(x), longest, device=device) + lengths[part] - 1])
        column = torch.arange(columns, device=device)
        visible = (column < lengths[:, None]) | (column >= longest)
        rows = _DecodeBatch(
            cache=cache,
            filled=longest,
            bias=attention_bias(visible, self._backend.dtype),
            position=lengths,
            prompt=torch.arange(count, device=device),
            running=torch.ones(count, dtype=torch.bool, device=device),
        )
        return rows, torch.cat(last)

    def _decode(self, rows: "_DecodeBatch", tokens: Tensor) -> Tensor:
        *_, residual = self._target.residuals(tokens, rows.position, rows.attention, self._backend)
        rows.filled += 1
        rows.position = rows.position + 1
        return residual

    def _top_candidates(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 logits and the ids of each row's candidates, best first."""
        target = self._target
        hidden = rms_norm(residual, target.output_norm, target.eps)
        ids = top_ids(hidden @ target.head.T, TEACHER_CANDIDATES)
        # Logits in bfloat16 tie too often to rank the winners, so those are scored again.
        logits = (target.head[ids].float() * hidden.float()[:, None]).sum(-1)
        logits, order = logits.sort(dim=-1, descending=True)
        return logits, ids.gather(1, order)


@dataclass
class _DecodeBatch:
    """The sequences of a batch that are still being decoded."""

    cache: Tensor  # [layers, 2, rows, kv heads, columns, D]
    filled: int  # the columns in use
    bias: Tensor  # [rows, columns]
    position: Tensor
    prompt: Tensor  # each row's index in the batch
    running: Tensor  # false from the end token until the row is dropped

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.cache[layer, :, :, :, : self.filled + 1]
        keys[:, :, -1], values[:, :, -1] = k, v
        return attend(q[:, None], keys, values, self.bias[:, None, None, : self.filled + 1])[:, 0]

    def drop_finished(self) -> Tensor:
        """Moves running rows from the end into the holes, and returns each row's former index."""
        count = int(self.running.sum())
        holes = (~self.running[:count]).nonzero()[:, 0]
        movers = self.running[count:].nonzero()[:, 0] + count
        for layer in self.cache[..., : self.filled, :]:
            layer[:, holes] = layer[:, movers]
        order = torch.arange(count, device=holes.device)
        order[holes] = movers
        self.cache = self.cache[:, :, :count]
        self.bias, self.position = self.bias[order], self.position[order]
        self.prompt, self.running = self.prompt[order], self.running[order]
        return order


def top_ids(logits: Tensor, count: int) -> Tensor:
    """`topk` in one pass over the logits: the top tokens lie in the chunks with the best maxima."""
    size = _VOCABULARY_CHUNK
    if logits.shape[1] < count * size:
        return logits.topk(count).indices
    if padding := -logits.shape[1] % size:
        logits = functional.pad(logits, (0, padding), value=-torch.inf)
    chunked = logits.view(len(logits), -1, size)
    chunks = chunked.amax(-1).topk(count).indices
    within = chunked.gather(1, chunks[:, :, None].expand(-1, -1, size)).flatten(1)
    places = within.topk(count).indices
    return chunks.gather(1, places // size) * size + places % size


def _sample(logits: Tensor, ids: Tensor, step: int, random: torch.Generator) -> Tensor:
    """Gumbel-max sampling among the candidates for a random subset of rows; argmax for others."""
    uniform = torch.rand(len(ids), 1 + ids.shape[1], generator=random, device=ids.device)
    sampled = uniform[:, :1] < (1.0 if step < _SAMPLED_PREFIX else _SAMPLED_FRACTION)
    gumbel = -(-uniform[:, 1:].log()).log()
    choice = torch.where(sampled, logits + gumbel, logits).argmax(-1, keepdim=True)
    return ids.gather(1, choice)[:, 0]
