"""The first stage of encoding: cuts added tokens out of a text, and normalizes the rest.

The rules are those of the tokenizers package. It cannot apply them itself, because it could not
tell a template's special token from the same text in a message (see literal.py).
"""

import re
import unicodedata
from collections.abc import Callable, Container, Iterator

from tokenizers import normalizers

from draftline.text.literal import unescape
from draftline.text.vocabulary import SPACE, Vocabulary

_NFC = normalizers.NFC()  # its Unicode tables differ from those of unicodedata
# No combining mark is below U+0300.
_ESCAPED_BEFORE_MARKS = re.compile("[\ud800-\udfff]{2}[^\0-\u02ff\ud800-\udfff]+")
_WHITESPACE = re.compile(r"[^\S\x1c-\x1f]*")  # Unicode's White_Space


class AddedTokens:
    def __init__(self, vocabulary: Vocabulary, escape: Callable[[str], str]) -> None:
        self._lstrip, self._single_word, self._normalized = (
            set(vocabulary.ids(f"hf.{flag}_ids"))
            for flag in ("lstrip", "single_word", "normalized")
        )
        self._rstrip, self._escape = set(vocabulary.stripping_ids()), escape
        prepends = vocabulary.adds_space_prefix and not vocabulary.from_transformers
        self._normalizers = vocabulary.array("hf.normalizers", str, ["Prepend"] * prepends)
        added = list(vocabulary.added.items())
        # A token that is no markup is found in messages too, where it may be escaped.
        added += [(escape(token), id) for token, id in added if token not in vocabulary.markup]
        self._raw = {token: id for token, id in added if id not in self._normalized}
        self._normal = {self.normalize(token): id for token, id in added if id in self._normalized}
        self._raw_pattern, self._normal_pattern = _any_of(self._raw), _any_of(self._normal)

    def split(self, text: str, skip: Container[int] = ()) -> Iterator[int | str]:
        """The ids of the added tokens, except those in `skip`, and the text between them."""
        for raw in self._cut(text, self._raw_pattern, self._raw, skip):
            if isinstance(raw, int):
                yield raw
                continue
            for part in self._cut(self.normalize(raw), self._normal_pattern, self._normal, skip):
                yield part if isinstance(part, int) else unescape(part)

    def normalize(self, text: str) -> str:
        text = self._compose(text)
        if "Replace" in self._normalizers:
            text = text.replace(" ", SPACE)
        return SPACE + text if "Prepend" in self._normalizers else text

    def spelling(self, id: int, token: str) -> str:
        """A token as it is matched, which is also how it decodes."""
        return self.normalize(token) if id in self._normalized else token

    def _compose(self, text: str) -> str:
        if "NFC" not in self._normalizers or text.isascii():
            return text
        # The package takes no surrogates, so escaped characters are composed apart from the rest.
        text = _ESCAPED_BEFORE_MARKS.sub(self._compose_escaped, text)
        return re.sub("[^\ud800-\udfff]+", lambda run: _NFC.normalize_str(run[0]), text)

    def _compose_escaped(self, match: re.Match[str]) -> str:
        """An escaped "<" and U+0338, for example, are the one character U+226E."""
        composed = _NFC.normalize_str(plain := unescape(match[0]))
        return match[0] if composed[0] == plain[0] else self._escape(composed)

    def _cut(
        self, text: str, pattern: re.Pattern[str], ids: dict[str, int], skip: Container[int]
    ) -> Iterator[int | str]:
        done = 0
        for match in pattern.finditer(text):
            id, (start, end) = ids[match[0]], match.span()
            if id in skip or (id in self._single_word and _touches_word(text, start, end)):
                continue
            if id in self._lstrip:
                start = max(done, start - _whitespace_end(text[done:start][::-1], 0))
            if id in self._rstrip:
                end = _whitespace_end(text, end)
            if start > done:
                yield text[done:start]
            if start < end:  # or the token is whitespace that the one before has stripped
                yield id
            done = end
        if done < len(text):
            yield text[done:]


def _any_of(tokens: dict[str, int]) -> re.Pattern[str]:
    """A pattern that takes the longest token where several begin at one place."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or r"\A(?!)")


def _whitespace_end(text: str, start: int) -> int:
    match = _WHITESPACE.match(text, start)
    return match.end() if match else start


def _touches_word(text: str, start: int, end: int) -> bool:
    """Whether a neighbour is a word character by Unicode's rule, which differs from Python's."""
    categories = map(unicodedata.category, text[max(start - 1, 0) : start] + text[end : end + 1])
    return any(category.startswith(("L", "M", "Nd", "Nl", "Pc")) for category in categories)
