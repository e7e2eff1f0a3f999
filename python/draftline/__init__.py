"""Speculative decoding for GGUF models that does not change one bit of their output."""

from draftline.batch import Batch
from draftline.draft_options import DraftOptions
from draftline.errors import (
    ConstraintError,
    ContextError,
    DeviceError,
    DeviceWarning,
    Error,
    FormatError,
    HubError,
    MismatchError,
    NumericError,
    OptionError,
    StateError,
    TemplateError,
    UnsupportedError,
)
from draftline.model import Model
from draftline.reply import (
    BatchInterrupt,
    Chunk,
    Cycle,
    Logprob,
    Reply,
    Stats,
    ToolCall,
    ToolCallDelta,
)
from draftline.session import Session, Stream
from draftline.text.tokenizer import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "BatchInterrupt",
    "Chunk",
    "ConstraintError",
    "ContextError",
    "Cycle",
    "DeviceError",
    "DeviceWarning",
    "DraftOptions",
    "Error",
    "FormatError",
    "HubError",
    "Logprob",
    "MismatchError",
    "Model",
    "NumericError",
    "OptionError",
    "Reply",
    "Session",
    "StateError",
    "Stats",
    "Stream",
    "TemplateError",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedError",
]
