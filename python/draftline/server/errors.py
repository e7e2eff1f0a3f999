"""Turns exceptions into HTTP errors, and decides what a client may see of them."""

import logging
import traceback
from typing import Any

from draftline import errors
from draftline.text.terminal import escape

CONTEXT_EXCEEDED = "context_length_exceeded"

_CLIENT_FAULTS = (
    *(ValueError, TypeError, RecursionError),
    *(errors.TemplateError, errors.UnsupportedError, errors.ContextError),
)


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(400, f"{what} is not supported", param=param, code="unsupported_parameter")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def refusal(error: Exception, param: str) -> ApiError:
    """For an exception from checking or encoding a request, which is usually the client's fault."""
    if isinstance(error, _CLIENT_FAULTS):
        code = CONTEXT_EXCEEDED if isinstance(error, errors.ContextError) else None
        return ApiError(400, str(error), param=param, code=code)
    return failure(error)


def failure(error: Exception) -> ApiError:
    """Logs the exception. Clients get only its type: the rest may hold paths or others' text."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, errors.ConstraintError):
        return ApiError(400, str(error), code="constraint_failed")
    numeric = isinstance(error, errors.NumericError)
    lines = traceback.format_exception(error, limit=0 if numeric else None)
    logging.getLogger("draftline.server").error("%s", escape("".join(lines).rstrip()))
    if numeric:
        return ApiError(500, "the model's logits are not finite numbers", code="logits_not_finite")
    if isinstance(error, errors.StateError):  # the engine is closed, or has not recovered
        return ApiError(503, str(error))
    return ApiError(500, f"{type(error).__name__} in the server; its log has the details")
