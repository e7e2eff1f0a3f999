"""`draftline serve`: an OpenAI-compatible HTTP server."""

import argparse
import signal
import socket
import sys
from dataclasses import fields
from pathlib import Path

from draftline.cli.options import add_model_options, at_least, load_model, summarize
from draftline.server import Settings, create_app, require_packages

_GRACE_SECONDS = 30
_MAX_PORT = 65535


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "serve a model over OpenAI's HTTP protocol"
    parser = commands.add_parser("serve", help=summary, description=summary)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=at_least(0), default=8000, metavar="N", help="0 takes a free one (8000)")
    add("--name", help="what to call the model (default: its file's, folder's or hub name)")
    add("--literal-messages", action="store_true", help="keep special tokens in messages as text")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--api-key", metavar="KEY", help="require this bearer token")
    add("--api-key-file", type=Path, metavar="FILE", help="the same, kept out of the process list")
    add_model_options(parser)

    add = parser.add_argument_group("limits").add_argument
    for name, least, meaning in (
        ("concurrency", 1, "requests that share a step (%(default)s)"),
        ("max_queue", 0, "requests that may wait beyond those (%(default)s)"),
        ("max_body_bytes", 1, "of a request (%(default)s)"),
        ("context", 1, "tokens in a prompt and its reply (default: the model's)"),
        ("cache_tokens", 1, "in all caches together (default: two contexts, and at least 32768)"),
    ):
        option, default = f"--{name.replace('_', '-')}", getattr(Settings, name)
        add(option, type=at_least(least), default=default, metavar="N", help=meaning)
    parser.set_defaults(handler=_serve)


def _serve(arguments: argparse.Namespace) -> int:
    require_packages("fastapi", "uvicorn")
    import uvicorn

    if arguments.api_key_file is not None:
        arguments.api_key = arguments.api_key_file.read_text(encoding="utf-8-sig").strip()
    settings = Settings(**{each.name: getattr(arguments, each.name) for each in fields(Settings)})
    # A port that is taken should not be found out only after a long load.
    with _listen(arguments.host, arguments.port) as listener, load_model(arguments) as model:
        config = uvicorn.Config(
            create_app(model, settings),
            log_level="warning",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, which would kill the process.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        host, port = listener.getsockname()[:2]
        print(
            f"Serving {summarize(model)}, "
            f"at http://{f'[{host}]' if ':' in host else host}:{port}/v1",
            file=sys.stderr,
            flush=True,
        )
        server.run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    if port > _MAX_PORT:
        raise ValueError(f"--port must be at most {_MAX_PORT}, not {port}")
    if not host:  # which the socket would take for every address
        raise ValueError("--host must not be empty")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, a short event waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
