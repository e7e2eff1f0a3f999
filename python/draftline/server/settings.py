"""The operator's settings, from the flags of `draftline serve` or the caller of `create_app`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from draftline import arguments
from draftline.batch import CONCURRENCY

# How long a client may take to send its body, or to take more of its response. Without a deadline,
# a stalled client would keep its slot for ever.
CLIENT_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str | None = None  # of the model; by default its file's, folder's or hub name
    api_key: str | None = field(default=None, repr=False)
    allow_origins: Sequence[str] = ()  # web pages that may call the server; "*" is all
    allow_hosts: Sequence[str] = ()  # public DNS names that lead to the server; "*" is all
    # None: on unless a request says false. True: always on. False: off unless a request says true.
    literal_messages: bool | None = None
    think: bool = True  # if false, only `enable_thinking` in a request turns thinking on
    max_queue: int = 256  # replies that are admitted beyond `concurrency`
    max_body_bytes: int = 4 << 20
    cache_dir: str | os.PathLike[str] | None = None  # keeps the prefix cache across restarts
    cache_dir_bytes: int = 16 << 30
    # These four go to `Model.batch`.
    concurrency: int = CONCURRENCY
    cache_tokens: int | None = None
    context: int | None = None
    draft_tokens: int | None = None

    @property
    def slots(self) -> int:
        return self.concurrency + self.max_queue

    def __post_init__(self) -> None:
        arguments.flag("think", self.think)
        arguments.integer("max_queue", self.max_queue)
        arguments.integer("max_body_bytes", self.max_body_bytes, least=1)
        arguments.integer("cache_dir_bytes", self.cache_dir_bytes, least=1, most=2**63)
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            arguments.refuse_type("cache_dir", "a path", self.cache_dir)
        if self.cache_dir == "":
            raise ValueError("cache_dir must not be empty")
        if self.literal_messages is not None:
            arguments.flag("literal_messages", self.literal_messages)
        for name, value in (("name", self.name), ("api_key", self.api_key)):
            if not isinstance(value, str | None):
                arguments.refuse_type(name, "a string", value)
            if value is not None and not value.strip():
                raise ValueError(f"{name} must not be empty")
        if self.api_key and not self.api_key.isprintable():  # no header could carry it
            raise ValueError("api_key must be one line of text")
        for name, values, pattern, form in (
            ("allow_origins", self.allow_origins, r"[\w+.-]+://[^/*\s]+/?", "SCHEME://HOST[:PORT]"),
            ("allow_hosts", self.allow_hosts, r"[\w:][\w.:%-]*", "host names"),
        ):
            if isinstance(values, str) or not isinstance(values, Sequence):
                arguments.refuse_type(name, "a list of strings", values)
            if wrong := [each for each in values if not re.fullmatch(rf"\*|{pattern}", each)]:
                raise ValueError(f"{name} takes {form} or '*', not {wrong[0]!r}")
