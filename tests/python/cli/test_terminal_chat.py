"""The chat of `draftline run`, through a pseudo-terminal."""

import json
import os
import re
import select
import subprocess
import sys

import pytest

from support import models

PROMPT = b"\x1b[?2004h"  # the line editor turns bracketed paste on when it is ready for keys
REPLY = "X\x1b]0;\aY"  # tries to set the window's title


class Terminal:
    def __init__(self, arguments, folder, code):
        self._keyboard, theirs = os.openpty()
        # The terminal must be the child's controlling one, for Ctrl-C to become a signal.
        attach = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY)"
        code = f"{attach}\n{code}\nfrom draftline.cli.main import main; raise SystemExit(main())"
        self.process = subprocess.Popen(
            [sys.executable, "-c", code, "run", *arguments],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            cwd=folder,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
        )
        os.close(theirs)
        self._folder = folder
        self.banner = self.type("")

    def type(self, keys, until=PROMPT):
        """Returns what is shown, up to the next prompt."""
        os.write(self._keyboard, keys.encode())
        shown = b""
        while until not in shown:
            assert select.select([self._keyboard], [], [], 120)[0], shown
            shown += os.read(self._keyboard, 1)
        return shown.decode(errors="replace")

    def messages(self):
        self.type("/save chat.json\r")
        saved = json.loads((self._folder / "chat.json").read_text())
        return [(message["role"], message["content"]) for message in saved]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)


@pytest.fixture
def chat(flags, tmp_path):
    opened = []

    def chat(ids, *arguments, keys=None, code=""):
        model = models.write_reciter(tmp_path / "m.gguf", ids, keys)
        opened.append(Terminal(["-m", str(model), *flags, *arguments], tmp_path, code))
        return opened[-1]

    yield chat
    for terminal in opened:
        terminal.close()


def test_a_paste_is_one_message_and_ctrl_c_keeps_the_chat(chat, placement):
    terminal = chat([*models.byte_ids(REPLY), models.EOS])
    assert f"m.gguf, draft ngram, on {placement['device']}" in terminal.banner
    shown = terminal.type("\x1b[200~one\r  two\rthree\x1b[201~\r")
    assert r"X\x1b]0;\x07Y" in shown and "\x1b]0;" not in shown
    terminal.type("never sent\x03")
    terminal.type("no\rbracketed\rpaste\r")
    terminal.type(" /bye\x1b\rok\r")
    asked = ["one\n  two\nthree", "no\nbracketed\npaste", " /bye\nok"]
    turns = [turn for text in asked for turn in (("user", text), ("assistant", REPLY))]
    assert terminal.messages() == turns
    terminal.type("\x04", until=b"")
    assert terminal.process.wait(120) == 0


def test_commands(chat, tmp_path):
    terminal = chat([*models.byte_ids("X"), models.EOS], "--system=Old.")
    assert "/load FILE" in terminal.type("/help\r")
    assert "cannot understand this /hlep" in terminal.type("/hlep\r")
    terminal.type("hi\r")
    terminal.type("/system New.\r")
    whole = [("system", "New."), ("user", "hi"), ("assistant", "X")]
    assert terminal.messages() == whole

    terminal.type("/save kept.json\r")
    terminal.type("/reset\r")
    assert terminal.messages() == whole[:1]
    terminal.type("/load kept.json\r")
    (tmp_path / "notes.txt").write_text("mine")
    assert "File exists" in terminal.type("/save notes.txt\r")
    assert "No such file" in terminal.type("/load ~no-such-user/chat.json\r")
    assert "notes.txt is not JSON" in terminal.type("/load notes.txt\r")
    assert (terminal.messages(), (tmp_path / "notes.txt").read_text()) == (whole, "mine")
    terminal.type("/bye\r", until=b"")
    assert terminal.process.wait(120) == 0


def test_a_save_that_fails_keeps_the_earlier_one(chat, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))"
    terminal = chat([models.EOS], "--system=Old.", code=limit)
    terminal.messages()
    terminal.type(f"/system {'x' * 200}\r")
    assert terminal.messages() == [("system", "Old.")]


def test_thinking_is_dimmed_and_ctrl_c_drops_only_the_reply(chat, load, tiny):
    think = load(tiny()).tokenizer.encode("<think>", special=True)
    terminal = chat([*think, *models.byte_ids("A")], keys={"llama.context_length": 1 << 20})
    terminal.type("hi\r", until=b"\x1b[2mA")
    assert "[dropped" in terminal.type("\x03")
    assert terminal.messages() == []


def test_loading_and_a_long_prompt_show_their_progress(chat, placement):
    if placement["device"] == "cuda":
        pytest.skip("a GPU reads this prompt in one pass")
    # The waits last until the display has been drawn at each stage, whatever the machine's speed.
    slow = """
import time, draftline
from draftline.cli import display
from draftline.generation import Generation
drawn, escape, load, advance = [""], display.escape, draftline.Model.__init__, Generation.advance
display.escape, display._PATIENCE_SECONDS = lambda text: drawn.append(text) or escape(text), 0
def after_drawing(function):
    def call(*arguments, **keywords):
        count = len(drawn)
        while len(drawn) < count + 2 and not advanced[2:]:
            time.sleep(0.01)
        advanced.extend([1] * (function is advance))
        return function(*arguments, **keywords)
    return call
advanced = []
draftline.Model.__init__, Generation.advance = after_drawing(load), after_drawing(advance)
"""
    keys = {"llama.context_length": 4096}
    terminal = chat(
        [*models.byte_ids("X"), models.EOS], "--system", "Q" * 2000, keys=keys, code=slow
    )
    assert re.search(r"Loading m\.gguf \[\d+ s\]", terminal.banner)
    shown = terminal.type("hi\r")
    assert re.search(r"Reading the prompt: [1-9]\d\d of 2,0\d\d tokens", shown)
    assert "\r\x1b[K\x1b[?7l\x1b[?7hX" in shown  # the line is erased before the reply
