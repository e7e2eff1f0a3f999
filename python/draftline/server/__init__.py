"""An OpenAI-compatible HTTP server. It needs the `server` extra."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from draftline.errors import UnsupportedError
from draftline.model import Model
from draftline.server.settings import Settings

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["Settings", "create_app"]


def create_app(model: Model | None = None, settings: Settings | None = None) -> "FastAPI":
    """An ASGI application that serves `model`, or else the default one. It never closes it."""
    require_packages("fastapi")
    from draftline.server.app import build_app

    return build_app(model or Model(), settings or Settings())


def require_packages(*names: str) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise UnsupportedError(
            f"the server needs {' and '.join(missing)}: pip install 'draftline[server]'"
        )
