"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from draftline.errors import ContextError, TemplateError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @staticmethod
    def of_refusal(error: Exception) -> "ApiError":
        """For an error from checking or encoding a request, which is usually the client's."""
        if isinstance(error, ContextError):
            return ApiError(400, str(error), code="context_length_exceeded")
        if isinstance(error, ValueError | TypeError | TemplateError):
            return ApiError(400, str(error))
        return ApiError.of_failure(error)

    @staticmethod
    def of_failure(error: Exception) -> "ApiError":
        return ApiError(500, f"{type(error).__name__}: {error}")

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": str(self),
                "type": "rate_limit_error" if self.status == 429 else kind,
                "param": self.param,
                "code": self.code,
            }
        }
