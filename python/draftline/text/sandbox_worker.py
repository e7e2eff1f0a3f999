"""The child process in which chat templates run. sandbox.py starts it as a script.

Jinja's sandbox keeps a template from files and from Python's internals. The kernel bounds its time
and memory, even inside a builtin that Python could not interrupt. This file must not import
draftline, which would slow its start and load the CUDA runtime.
"""

import json
import re
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Refusal(Exception):
    """The template called `raise_exception`."""


def raise_exception(reason: str) -> NoReturn:
    raise Refusal(reason)


def tojson(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps key order and escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache(maxsize=16)
def compile_template(source: str) -> tuple[Template, list[str]]:
    """The template in the dialect of transformers, and the variables that it reads."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters.update(tojson=tojson, from_json=lambda text: json.loads(text))
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    # `{% generation %}` marks the answers for training. To render, it is only a scope.
    tree = environment.parse(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source))
    return environment.from_string(tree), sorted(meta.find_undeclared_variables(tree))


def answer(request: dict[str, Any], max_bytes: int) -> dict[str, Any]:
    """Renders the request's variables or, if it has none, lists those that the template reads."""
    stage = "is not valid"
    try:
        template, names = compile_template(request["source"])
        if request["variables"] is None:
            return {"result": names}
        stage = "failed"
        if len(text := template.render(request["variables"])) > request["characters"]:
            return {"error": f"went over its limit of {request['characters']:,} characters"}
        return {"result": text}
    except MemoryError:
        return {"error": f"went over its limit of {max_bytes >> 20} MiB of memory"}
    except Exception as error:  # a template is a program, and can fail in any way
        stage = "refused the messages" if isinstance(error, Refusal) else stage
        return {"error": f"{stage}: {error!s:.500}"}


def main(max_bytes: int) -> None:
    """Answers each line of JSON with another, until the parent closes the pipe or exits."""
    if sys.platform == "linux":  # macOS does not enforce this limit
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        inherited = [each for each in resource.getrlimit(resource.RLIMIT_AS) if each > 0]
        limit = min([mapped + max_bytes, *inherited])
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # SIGPROF's default action ends the process, but the parent may have ignored or blocked it.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for line in sys.stdin.buffer:
        request = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        reply = json.dumps(answer(request, max_bytes), ensure_ascii=False)
        sys.stdout.buffer.write(reply.encode("utf-8", "surrogatepass") + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]))
