"""Speculative decoding for GGUF models that does not change one bit of their output."""

from draftline.batch import Batch
from draftline.draft_options import DraftOptions
from draftline.errors import (
    ContextError,
    DeviceError,
    Error,
    FormatError,
    HubError,
    MismatchError,
    StateError,
    TemplateError,
    UnsupportedError,
)
from draftline.model import Model
from draftline.reply import Chunk, Cycle, Logprob, Reply, Stats
from draftline.session import Session, Stream
from draftline.text.tokenizer import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Chunk",
    "ContextError",
    "Cycle",
    "DeviceError",
    "DraftOptions",
    "Error",
    "FormatError",
    "HubError",
    "Logprob",
    "MismatchError",
    "Model",
    "Reply",
    "Session",
    "StateError",
    "Stats",
    "Stream",
    "TemplateError",
    "Tokenizer",
    "UnsupportedError",
]
