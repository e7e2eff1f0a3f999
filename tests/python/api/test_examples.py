"""The Python examples, run as scripts on a tiny model. `.ci/run` builds the C++ one."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest

import draftline
from support.servers import Server

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, placement):
    monkeypatch.setattr(draftline, "Model", partial(draftline.Model, **placement))

    def run(name, argument):
        monkeypatch.setattr("sys.argv", [name, str(argument)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_chat(run, tiny):
    first, second = map(int, re.findall(r"a pass, (\d+) reused]", run("chat.py", tiny())))
    assert first == 0 < second


def test_batch(run, tiny):
    assert run("batch.py", tiny()).endswith("Same as alone: True\n")


def test_python_drafter(run, tiny):
    assert run("python_drafter.py", tiny()).endswith(
        "[8 passes instead of 64]\nSame as plain: True\n"
    )


def test_openai_client(run, tiny, placement, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(placement, tiny()) as server:
        output = run("openai_client.py", server.url)
    assert re.search(r"\S.*\n\[[1-9]\d* tokens, \d+ of them drafted]\n$", output, re.DOTALL)
