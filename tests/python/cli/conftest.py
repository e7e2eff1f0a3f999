"""Fixtures that run the `draftline` command."""

import dataclasses
import os
import sys

import pytest

from draftline.cli.main import main
from draftline.generation import Generation


@pytest.fixture
def flags(placement):
    return [f"--{name}={value}" for name, value in placement.items() if value is not None]


@pytest.fixture
def cli(flags, capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and returns its status, stdout and stderr."""

    def cli(command, model, *arguments, stdin=None):
        (given := tmp_path / "stdin").write_bytes(
            stdin.encode() if type(stdin) is str else stdin or b""
        )
        saved = os.dup(0)
        with open(os.devnull if stdin is None else given) as file:  # noqa: PTH123
            os.dup2(file.fileno(), 0)
            monkeypatch.setattr(sys, "stdin", file)
            try:
                status = main([command, *flags, "-m", *map(str, (model, *arguments))])
            finally:
                os.dup2(saved, 0)
                os.close(saved)
        return status, *capsys.readouterr()

    return cli


@pytest.fixture
def spoil_drafted_replies(monkeypatch):
    """Changes the third token of every reply that a drafter took part in."""
    finish = Generation._reply

    def spoiled(self, native):
        reply = finish(self, native)
        if not reply.stats.drafted:
            return reply
        return dataclasses.replace(reply, tokens=[*reply.tokens[:2], -1, *reply.tokens[3:]])

    monkeypatch.setattr(Generation, "_reply", spoiled)
