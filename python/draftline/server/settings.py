"""What an operator chooses."""

from dataclasses import dataclass, field

from draftline import arguments
from draftline.batch import CONCURRENCY


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str | None = None  # of the model; by default its file's, folder's or hub name
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256  # requests that are let in beyond `concurrency`
    max_body_bytes: int = 4 << 20
    literal_messages: bool = False  # for every chat request, as for `Tokenizer.encode_chat`
    # As for `Model.batch`.
    concurrency: int = CONCURRENCY
    cache_tokens: int | None = None
    context: int | None = None
    draft_tokens: int | None = None

    def __post_init__(self) -> None:
        arguments.integer("max_queue", self.max_queue)
        arguments.integer("max_body_bytes", self.max_body_bytes, least=1)
        arguments.flag("literal_messages", self.literal_messages)
        for name, value in (("name", self.name), ("api_key", self.api_key)):
            if not isinstance(value, str | None):
                arguments.refuse_type(name, "a string", value)
            if value is not None and not value.strip():
                raise ValueError(f"{name} must not be empty")
