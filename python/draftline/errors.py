"""The exceptions that draftline raises, beside ValueError, TypeError and FileNotFoundError."""


class Error(Exception):
    """Base of draftline's own exceptions."""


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


class ContextError(Error):
    """The tokens do not fit the session's context."""


class StateError(Error):
    """An object was used after it was closed, or while another call was using it."""


class HubError(Error):
    """A model could not be found on the hub, or not be downloaded."""


class TemplateError(Error):
    """A chat template is missing, or refused the messages."""


class DeviceWarning(RuntimeWarning):
    """`device="auto"` found a GPU, could not use it, and took the CPU."""
