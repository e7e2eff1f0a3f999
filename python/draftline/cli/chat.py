"""The chat of `draftline run`: its messages, its slash commands and its line editor."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from draftline.atomic import replacing
from draftline.errors import Error
from draftline.hub.resolve import local_path
from draftline.reply import Reply
from draftline.task import Messages
from draftline.text.records import decode_text
from draftline.text.terminal import unescaped

_HELP = """\
/system TEXT  set the system message
/reset        forget every other message
/save FILE    write the messages as JSON
/load FILE    go on from saved messages
/bye          leave, as Ctrl-D does
Ctrl-C drops the line or the reply in progress. Alt-Enter starts a new line.
To send a message that looks like a command, put a space before it."""
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
# A piped document must not be able to set the system message or to touch files.
_TERMINAL_ONLY = ("/system", "/save", "/load")
_PIPED = ("/reset", "/bye", "/help", *_TERMINAL_ONLY)


class Chat:
    """`answer` prints the reply to a conversation, and returns it."""

    def __init__(self, answer: Callable[[Messages], Reply], messages: Messages) -> None:
        self._answer, self._messages = answer, list(messages)
        self._files: set[Path] = set()  # saved or loaded in this chat: /save replaces no other
        self._terminal = sys.stdin.isatty()

    def run(self) -> None:
        try:
            self._read_terminal() if self._terminal else self._read_pipe()
        except EOFError:
            return

    def _read_terminal(self) -> None:
        print("/help lists the commands, and Ctrl-D leaves.", file=sys.stderr)
        read = _line_editor()
        while True:
            try:
                self._take(read())
            except KeyboardInterrupt:
                print("[dropped; Ctrl-D leaves]", file=sys.stderr)
            except BrokenPipeError:
                raise
            except (Error, OSError, TypeError, ValueError) as error:
                print(f"[{error}]", file=sys.stderr)

    def _read_pipe(self) -> None:
        print("Each line is a turn. With - as PROMPT, all of stdin is one.", file=sys.stderr)
        empty = True
        for number, data in enumerate(sys.stdin.buffer, start=1):
            self._take(line := decode_text(data, "stdin", number).strip())
            empty &= not line
        if empty:
            raise ValueError("there is no PROMPT, and stdin is empty")

    def _take(self, line: str) -> None:
        command = _COMMAND.fullmatch(line.rstrip())
        if command and (self._terminal or command[1].lower() in _PIPED):
            self._obey(command[1].lower(), command[2])
        elif line.strip():
            asked = [*self._messages, {"role": "user", "content": line}]
            self._messages = [*asked, self._answer(asked).message]

    def _obey(self, command: str, operand: str | None) -> None:
        system = [message for message in self._messages[:1] if message["role"] == "system"]
        match command, operand:
            case _ if command in _TERMINAL_ONLY and not self._terminal:
                raise ValueError(f"{command} works only at a terminal")
            case "/bye" | "/exit" | "/quit", None:
                raise EOFError
            case "/help" | "/?", _:
                print(_HELP, file=sys.stderr)
            case "/reset" | "/clear", None:
                self._messages = system
            case "/system", str(text):
                self._messages[: len(system)] = [{"role": "system", "content": text}]
            case "/save" | "/load", str(name):
                path = local_path(name.strip("'\"")).absolute()
                self._save(path) if command == "/save" else self._load(path)
                self._files.add(path)
                print(f"[{len(self._messages)} messages in {path}]", file=sys.stderr)
            case _:
                raise ValueError(f"cannot understand this {command}; /help lists the commands")

    def _save(self, path: Path) -> None:
        data = json.dumps(self._messages, ensure_ascii=False, indent=2).encode() + b"\n"
        if path not in self._files:
            path.touch(exist_ok=False)
        with replacing(path.resolve()) as partial:  # a full disk must not cost the earlier save
            partial.write_bytes(data)

    def _load(self, path: Path) -> None:
        try:
            messages = json.loads(decode_text(path.read_bytes(), path))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        if type(messages) is not list or not all(type(m) is dict and "role" in m for m in messages):
            raise ValueError(f"{path} must hold a list of messages, each with a role")
        self._messages = messages


def _line_editor() -> Callable[[], str]:
    """Returns a function that reads one message, with history. A paste is one message."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.filters import has_focus
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))

    @keys.add("enter", filter=has_focus("DEFAULT_BUFFER"))
    def send(event: KeyPressEvent) -> None:
        # Without bracketed paste, a pasted newline is an Enter with more keys right behind it.
        if any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    screen: Any = unescaped(sys.stdout if sys.stdout.isatty() else sys.stderr)
    return PromptSession[str]("> ", key_bindings=keys, output=create_output(screen)).prompt
