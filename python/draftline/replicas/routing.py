"""Chooses the replica for a request: the one whose prefix cache holds its conversation.

The router has no tokenizer and never sees the caches. It remembers digests of the prompts' text
that it sent to each replica. A wrong guess costs some prefill, and never changes a reply.
"""

import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from xxhash import xxh3_64

_SCOPE_FIELDS = ("user", "safety_identifier", "cache_salt")
# The fields that make up a prompt in every protocol, in the order in which it has them.
_CHAT_FIELDS = ("tools", "system", "instructions", "messages", "input")
_TEXT_FIELDS = ("input_extra", "input_prefix", "prompt")
# Clients write these differently from one turn to the next, or they are alike in all requests.
_MARKUP = {"role", "type", "cache_control"}

_BLOCK = 256  # characters between the prefixes of one text
_REMEMBERED = 1 << 16  # prefixes for each replica: up to about four million tokens


def prefix_digests(body: bytes, credentials: str) -> list[int]:
    """Of ever longer prefixes of a request's prompt. Clients that share no cache share none."""
    try:
        fields = dict(json.loads(body))
        chat = [block for name in _CHAT_FIELDS for block in _blocks(fields.get(name))]
        text = [block for name in _TEXT_FIELDS for block in _blocks(fields.get(name))]
    except (ValueError, TypeError, RecursionError):
        return []  # the replica will say what is wrong with it
    state, digests = xxh3_64(ascii([credentials, *map(fields.get, _SCOPE_FIELDS)]).encode()), []
    # A text's last block is left out, since its continuation would fill that block further.
    for block in chat + (text[:-1] or text):
        state.update(block.encode(errors="surrogatepass"))
        digests.append(state.intdigest())
    return digests


def _blocks(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key not in _MARKUP]
    elif isinstance(value, list) and value and isinstance(value[0], int):
        value = str(value)  # token ids
    if isinstance(value, str):
        yield from (value[start : start + _BLOCK] for start in range(0, len(value), _BLOCK))
    elif isinstance(value, list):
        for each in value:
            yield from _blocks(each)


@dataclass(eq=False)
class Destination:
    """What the router knows of one replica."""

    load: int = 0  # requests in progress
    # The least recently sent first, each with whether it was ever a whole prompt.
    _prefixes: OrderedDict[int, bool] = field(default_factory=OrderedDict)

    def match(self, digests: Sequence[int]) -> tuple[bool, int]:
        """Whether the prompt continues one that was sent here, and its longest known prefix."""
        known = list(takewhile(self._prefixes.__contains__, digests))
        return any(self._prefixes[digest] for digest in known[: len(digests) - 1]), len(known)

    def remember(self, digests: Sequence[int]) -> None:
        for digest in reversed(digests):  # so that a prefix is forgotten after its extensions
            self._prefixes[digest] = self._prefixes.pop(digest, False) or digest == digests[-1]
        while len(self._prefixes) > _REMEMBERED:
            self._prefixes.popitem(last=False)

    def forget(self) -> None:
        self._prefixes.clear()


def choose(destinations: Sequence[Destination], digests: Sequence[int], slots: int) -> int:
    """The index of the replica that should answer. Each refuses requests beyond its `slots`.

    A conversation stays where it is, unless that replica is full or far busier than another. A new
    one goes to the least busy replica, even if another has its system prompt: or all would.
    """
    overloaded = min(2 * min(each.load for each in destinations) + 4, slots)

    def merit(each: Destination) -> tuple[int, ...]:
        continues, length = each.match(digests)
        stays = continues and each.load < overloaded
        return length if stays else 0, -each.load, length, -len(each._prefixes)

    return destinations.index(max(destinations, key=merit))
