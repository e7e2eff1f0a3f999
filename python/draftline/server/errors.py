"""Turns exceptions into HTTP errors in OpenAI's shape, and decides what a client may see."""

import json
import logging
import traceback
from collections.abc import Mapping

from starlette.responses import Response

from draftline.errors import ContextError, NumericError, TemplateError, UnsupportedError
from draftline.text.terminal import escape

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def json(self) -> str:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error})  # in ASCII, since it may quote a lone surrogate

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        headers = headers or _HEADERS.get(self.status)
        return Response(self.json(), self.status, headers, "application/json")


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(400, f"{what} is not supported", param=param, code="unsupported_parameter")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def refusal(error: Exception, param: str) -> ApiError:
    """For an exception from checking or encoding a request, which is usually the client's fault."""
    if isinstance(error, ValueError | TypeError | TemplateError | UnsupportedError | ContextError):
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return ApiError(400, str(error), param=param, code=code)
    return failure(error)


def failure(error: Exception) -> ApiError:
    """Logs the exception. Clients get only its type: the rest may hold paths or others' text."""
    if isinstance(error, ApiError):
        return error
    lines = traceback.format_exception(error, limit=0 if isinstance(error, NumericError) else None)
    logging.getLogger("draftline.server").error("%s", escape("".join(lines).rstrip()))
    if isinstance(error, NumericError):
        return ApiError(500, "the model's logits are not finite numbers", code="logits_not_finite")
    return ApiError(500, f"{type(error).__name__} in the server; its log has the details")
