"""`draftline serve`: an HTTP server for OpenAI's and Anthropic's clients."""

import argparse
import signal
import socket
import sys
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from draftline.cli.options import (
    add_model_options,
    add_replicas_option,
    at_least,
    load_model,
    open_replicas,
    summarize,
)
from draftline.model import Model
from draftline.server import Settings, create_app, require_packages
from draftline.server.settings import CLIENT_TIMEOUT_SECONDS
from draftline.text.records import decode_text

if TYPE_CHECKING:
    import uvicorn
    from fastapi import FastAPI

_GRACE_SECONDS = 30


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "serve a model over OpenAI's and Anthropic's HTTP protocols"
    parser = commands.add_parser("serve", help=summary, description=summary)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=at_least(0), default=8000, metavar="N", help="0 takes a free one (8000)")
    add("--name", help="what to call the model (default: its file's, folder's or hub name)")
    literal = "keep special tokens in chat messages as text always, or with --no- only on request "
    literal += "(default: unless a request opts out)"
    add("--literal-messages", action=argparse.BooleanOptionalAction, help=literal)
    add("--no-think", dest="think", action="store_false", help="turn the model's thinking off")
    allow = partial(add, action="append", default=[])
    allow("--allow-origin", dest="allow_origins", metavar="URL", help="admit this site's web pages")
    allow("--allow-host", dest="allow_hosts", metavar="NAME", help="answer to this public DNS name")
    add("--cache-dir", metavar="DIR", help="keep the prefix cache in this folder across restarts")
    add_replicas_option(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--api-key", metavar="KEY", help="require this key of clients")
    add("--api-key-file", type=Path, metavar="FILE", help="the same, kept out of the process list")
    add_model_options(parser)

    add = parser.add_argument_group("limits").add_argument
    for name, least, meaning in (
        ("concurrency", 1, "requests that share a step (%(default)s)"),
        ("max_queue", 0, "requests that may wait beyond those (%(default)s)"),
        ("max_body_bytes", 1, "of a request (%(default)s)"),
        ("cache_dir_bytes", 1, "of the files in --cache-dir (%(default)s)"),
        ("context", 1, "tokens in a prompt and its reply (default: the model's)"),
        ("cache_tokens", 1, "in all caches together (default: from the free memory)"),
    ):
        option, default = f"--{name.replace('_', '-')}", getattr(Settings, name)
        add(option, type=at_least(least), default=default, metavar="N", help=meaning)
    parser.set_defaults(handler=_serve)


def _serve(arguments: argparse.Namespace) -> int:
    require_packages("uvicorn")
    if (key_file := arguments.api_key_file) is not None:
        arguments.api_key = decode_text(key_file.read_bytes(), key_file).strip()
    if not arguments.host:  # which the socket would take for every address
        raise ValueError("--host must not be empty")
    arguments.allow_hosts = [*arguments.allow_hosts, arguments.host]
    settings = Settings(**{each.name: getattr(arguments, each.name) for each in fields(Settings)})
    # The port is bound first, so that a taken one is reported before a long load.
    with _listen(arguments.host, arguments.port) as listener:
        serve = _serve_model if arguments.replicas == 1 else _serve_replicas
        serve(arguments, settings, listener)
    return 0


def _serve_model(
    arguments: argparse.Namespace, settings: Settings, listener: socket.socket
) -> None:
    with load_model(arguments) as model:
        _host(create_app(model, settings), summarize(model), listener).run([listener])


def _serve_replicas(
    arguments: argparse.Namespace, settings: Settings, listener: socket.socket
) -> None:
    import asyncio

    from draftline.server.app import build_app

    with open_replicas(arguments) as cluster:
        from draftline.replicas.gateway import Gateway, deployed

        async def serve() -> None:
            gateway = await Gateway.open(handles, settings)
            app = build_app(gateway, settings)
            await _host(app, gateway.description, listener).serve([listener])

        arguments.api_key = None  # the arguments go to the replicas, which need no key
        name = f"draftline-{socket.gethostname()}-{listener.getsockname()[1]}"
        with deployed(cluster, name, partial(_open_model, arguments), settings) as handles:
            asyncio.run(serve())


def _open_model(arguments: argparse.Namespace) -> tuple[Model, str]:
    model = load_model(arguments)
    return model, summarize(model)


def _host(app: "FastAPI", description: str, listener: socket.socket) -> "uvicorn.Server":
    """Announces the server, and returns it ready to run."""
    import uvicorn

    from draftline.server.headers import HeaderDeadline

    config = uvicorn.Config(app, http=HeaderDeadline, log_level="warning", use_colors=False)
    config.timeout_graceful_shutdown = _GRACE_SECONDS
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which would kill the process.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    print(f"Serving {description}, at {url}", file=sys.stderr, flush=True)
    return server


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
    # Connections inherit this. Without it, Nagle's algorithm delays each small event.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Closing waits for unsent data, so a client that never reads would keep its socket and buffers.
    # On Linux the kernel drops it, just before the server's own deadline.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, int(1000 * (CLIENT_TIMEOUT_SECONDS - 5)))
    return listener
