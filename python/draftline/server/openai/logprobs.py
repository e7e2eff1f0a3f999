"""Log-probabilities in the shapes of OpenAI's two completion routes, and in vLLM's."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from draftline.reply import Logprob
from draftline.server.schema import Json
from draftline.text.tokenizer import Tokenizer


class LogprobWriter:
    """Each token's entry is a callable, for the JSON encoder's `default` to call.

    Building an entry as it is written keeps a long reply's memory small, and lets the encoder give
    up the GIL.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def chat(self, entries: Sequence[Logprob]) -> Json:
        return {"content": [partial(self._chat_entry, entry) for entry in entries], "refusal": None}

    def text(self, entries: Sequence[Logprob], start: int) -> tuple[Json, int]:
        """For tokens whose text begins at the offset `start`. Also gives the offset after them."""
        lengths = (self._characters(entry.token, special=False) for entry in entries)
        *offsets, end = accumulate(lengths, initial=start)
        return self._columns(entries) | {"text_offset": offsets}, end

    def echoed(self, first: int, entries: Sequence[Logprob], length: int) -> Json:
        """For a prompt of `length` characters. Its `first` token has no log-probability."""
        # Offsets count back from the end, since encoding may have put BOS or a space in front.
        lengths = (-self._characters(entry.token, special=True) for entry in reversed(entries))
        _, *offsets = (max(offset, 0) for offset in accumulate(lengths, initial=length))
        columns = self._columns(entries) | {"text_offset": offsets[::-1]}
        heads = {"tokens": self._spelling(first), "text_offset": 0}
        return {key: [heads.get(key), *column] for key, column in columns.items()}

    def by_id(self, entries: Sequence[Logprob]) -> list[object]:
        """vLLM's `prompt_logprobs`."""
        return [None, *(partial(self._id_entry, entry) for entry in entries)]

    def _columns(self, entries: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self._spelling(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [partial(self._text_entry, entry) for entry in entries],
        }

    def _chat_entry(self, entry: Logprob) -> Json:
        def describe(token: int, logprob: float) -> Json:
            data = list(self._tokenizer.token_bytes(token, special=True))
            return {"token": self._spelling(token), "logprob": _finite(logprob), "bytes": data}

        top = [describe(*other) for other in entry.alternatives]
        return describe(entry.token, entry.logprob) | {"top_logprobs": top}

    def _text_entry(self, entry: Logprob) -> Json:
        """The alternatives and the token itself, by spelling, or by id where that is taken."""
        top, owners = {}, {self._spelling(entry.token): entry.token}
        for token, logprob in (*entry.alternatives, (entry.token, entry.logprob)):
            owner = owners.setdefault(key := self._spelling(token), token)
            top[key if owner == token else f"token_id:{token}"] = _finite(logprob)
        return top

    def _id_entry(self, entry: Logprob) -> Json:
        ranks = {token: rank for rank, (token, _) in enumerate(entry.alternatives, 1)}
        return {
            str(id): {
                "logprob": _finite(p),
                "rank": ranks.get(id),
                "decoded_token": self._spelling(id),
            }
            for id, p in ((entry.token, entry.logprob), *entry.alternatives)
        }

    def _spelling(self, token: int) -> str:
        return self._tokenizer.token_bytes(token, special=True).decode("utf-8", "backslashreplace")

    def _characters(self, token: int, special: bool) -> int:
        data = self._tokenizer.token_bytes(token, special=special)
        return sum(not 0x80 <= byte < 0xC0 for byte in data)  # UTF-8 lead bytes


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else -9999.0  # OpenAI's minus infinity
