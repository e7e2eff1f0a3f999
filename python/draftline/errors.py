"""The exceptions that draftline raises, beside ValueError, TypeError and FileNotFoundError."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from draftline.reply import Reply


class Error(Exception):
    """Base of draftline's own exceptions."""

    replies: "list[Reply | None]"  # set if it ended `generate_batch`: those that had finished


class FormatError(Error):
    """A file is malformed or contradicts itself."""


class UnsupportedError(Error):
    """A well-formed file needs something that draftline does not implement."""


class MismatchError(Error):
    """A drafter does not fit its target."""


class DeviceError(Error):
    """A device is missing, out of memory or has failed."""


class NumericError(Error):
    """The model computed logits that are not finite."""


class ConstraintError(Error):
    """A grammar allows no next token, or has gone over one of its limits."""


class ContextError(Error):
    """The tokens do not fit the session's context."""


class StateError(Error):
    """An object was used after it was closed, or while another call was using it."""


class HubError(Error):
    """A model could not be found on the hub, or not be downloaded."""


class TemplateError(Error):
    """A chat template is missing, or refused the messages."""


class OptionError(ValueError):
    """A constraint, a tool or a choice of tool cannot be used. `option` is the keyword at fault."""

    def __init__(self, option: str, problem: str = "") -> None:
        super().__init__(f"{option} {problem}".rstrip())
        self.option = option


class DeviceWarning(RuntimeWarning):
    """`device="auto"` could not use the GPU that it found, or weights had to be offloaded."""


# Their messages say enough, so the commands show no traceback.
EXPECTED_ERRORS = (Error, ValueError, OSError, MemoryError)
