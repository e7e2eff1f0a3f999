"""Who may call the server, how others are refused, and whose prefix cache a request may use."""

import hashlib
import hmac
import json
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from draftline.server.errors import ApiError
from draftline.server.schema import Json
from draftline.server.settings import Settings
from draftline.server.tasks import UNSHARED

# DNS rebinding points a page's own domain at this server, so it needs a name in the public DNS.
_THIS_MACHINE = re.compile(r"(.+\.)?localhost|[\d.]+|\[.+\]")  # or any IP address
_PRIVATE_NAME = re.compile(r"[^.]*|.+\.(local|internal)")


class BrowserGuard:
    """Middleware that refuses foreign web pages, and speaks CORS with the allowed ones.

    CORS alone only hides the response: a page could still make the server work.
    """

    def __init__(
        self, app: ASGIApp, settings: Settings, refuse: Callable[[str, ApiError], Response]
    ) -> None:
        """`refuse` words an error in the protocol of a path."""
        self._refuse = refuse
        self._hosts = {_host_name(host) for host in settings.allow_hosts}
        self._any_host = "*" in self._hosts or settings.api_key is not None  # pages lack the key
        self._cors = CORSMiddleware(
            app,
            allow_origins=[origin.lower().removesuffix("/") for origin in settings.allow_origins],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._objection(Headers(scope=scope)) if scope["type"] == "http" else None
        app: ASGIApp = self._cors
        if reason:
            app = self._refuse(scope["path"], ApiError(403, reason, code="forbidden"))
        await app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _host_name(host)
        ours = name in self._hosts or _THIS_MACHINE.fullmatch(name)
        if not (ours or self._any_host or _PRIVATE_NAME.fullmatch(name)):
            return f"the host {name} is not allowed; see --allow-host"
        if origin is None or self._cors.is_allowed_origin(origin):
            return None
        same_origin = ours and origin.partition("://")[2] == host
        return None if same_origin else f"the origin {origin} is not allowed; see --allow-origin"


def check_api_key(headers: Headers, api_key: str | None) -> None:
    """The key comes as a bearer token, or in Anthropic's header."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if api_key is not None and not any(
        hmac.compare_digest(key.encode("latin-1"), api_key.encode()) for key in keys
    ):
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def cache_scope(headers: Headers, identity: str) -> str:
    """Equal for two requests only if their credentials and the `identity` in their bodies are.

    Credentials count even if this server checks none, since a proxy in front of it may.
    """
    if identity.startswith(UNSHARED):
        return identity
    credentials = [headers.get(name) for name in ("authorization", "x-api-key", "api-key")]
    return hashlib.sha256(ascii([credentials, identity]).encode()).hexdigest()


def error_response(error: ApiError, shape: Callable[[ApiError], Json]) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    text = json.dumps(shape(error))  # in ASCII, since it may quote a lone surrogate
    return Response(text, error.status, headers, "application/json")


def _host_name(host: str) -> str:
    return re.sub(r"\.?(:\d*)?$", "", host.lower(), count=1)
