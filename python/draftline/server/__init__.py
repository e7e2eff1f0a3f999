"""An HTTP server for OpenAI's and Anthropic's clients. All but `Settings` needs its extra."""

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
    require_packages()
    from draftline.server.app import build_app
    from draftline.server.service import ModelService

    settings = settings or Settings()
    return build_app(ModelService(model or Model(), settings), settings)


def require_packages(*more: str) -> None:
    if missing := [name for name in ("fastapi", "prometheus_client", *more) if not find_spec(name)]:
        raise UnsupportedError(
            f"the server needs {', '.join(missing)}: pip install 'draftline[server]'"
        )
