"""Compiles grammars for one vocabulary, and gives the engine their token masks."""

from collections.abc import Collection
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from draftline.grammar.lark import Lark
from draftline.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LIMITS = LLParserLimits(verbose_errors=False)


class _Vocabulary:
    """A tokenizer as llguidance's `TokenizerWrapper` reads it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokens = [tokenizer.token_bytes(id, special=True) for id in range(size)]
        special = {*tokenizer.markup.values(), *tokenizer.end_tokens}
        self.special_token_ids = sorted(id for id in special if id < size)
        self.eos_token_id = min(tokenizer.end_tokens)
        self._encode = tokenizer.encode_piece

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data.decode())


class Grammars:
    """The token trie that all of a model's grammars share. `size` is the width of its logits."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._markup = tokenizer.markup
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer, size))
        self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))

    def compile(self, source: str) -> LLMatcher:
        """A matcher at the start of a Lark grammar, to be copied for each reply."""
        grammar = LLMatcher.grammar_from_lark(source)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise ValueError(matcher.get_error().strip())
        return matcher

    def of_text(self, text: str) -> LLMatcher:
        """Allows only `text`, in which special tokens are parsed."""
        lark = Lark(self._markup)
        return self.compile(lark.source(lark.literal(text) or '""'))


class Constraint:
    """One reply's masks. The engine calls `commit` and then `fill` in each step."""

    def __init__(self, grammar: LLMatcher | None, min_tokens: int, ends: Collection[int]) -> None:
        self.error = ""  # why the latest empty mask was empty
        self._grammar, self._min_tokens, self._ends = grammar, min_tokens, ends
        self._matcher = grammar and grammar.deep_copy()
        self._tokens: list[int] = []

    def commit(self, tokens: list[int]) -> list[int]:
        """Appends tokens to the reply, and returns those that the grammar forces next."""
        self._tokens += tokens
        if self._matcher is None:
            return []
        self._matcher.consume_tokens(tokens)
        return self._matcher.compute_ff_tokens()

    def fill(self, drafts: list[int], out: "NDArray[np.int32]") -> None:
        """Writes bit masks, [len(drafts) + 1, words]. Row i is for the token after i drafts."""
        masks = out.view(np.uint32)
        masks.fill(0xFFFFFFFF)  # llguidance skips the rows after an illegal draft
        if self._matcher is not None:
            # It cannot roll an end token back, and no row after one is ever committed.
            drafts = list(takewhile(lambda token: token not in self._ends, drafts))
            matcher: Any = self._matcher  # llguidance's stubs lack this method
            matcher.unsafe_compute_mask_ptr_with_draft_token(
                masks.ctypes.data, masks[0].nbytes, drafts
            )
            if self._matcher.is_error():
                self._fill_up_to_error(drafts, masks)
        for mask in masks[: max(self._min_tokens - len(self._tokens), 0)]:
            others = mask.copy()
            for end in self._ends:
                others[end // 32] &= 0xFFFFFFFF ^ (1 << end % 32)
            if others.any():  # a finished grammar outranks min_tokens
                mask[:] = others

    def _fill_up_to_error(self, drafts: list[int], masks: "NDArray[np.uint32]") -> None:
        """Empties only the row at which a limit was hit, since its drafts may yet be rejected."""
        assert self._grammar is not None
        self._matcher = self._grammar.deep_copy()
        self._matcher.consume_tokens(self._tokens)
        probe = self._matcher.deep_copy()
        for row, mask in enumerate(masks[: len(drafts) + 1]):
            probe.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if probe.is_error():
                mask[:], self.error = 0, probe.get_error().strip()
                return
            probe.consume_tokens(drafts[row : row + 1])
