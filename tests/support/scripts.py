"""Makes any tiny model give scripted answers in chats, through the real engine and parser."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from draftline.task import Task


@contextmanager
def scripted_chats(answer):
    """Holds each reply to the text `answer(messages, options)`. Yields the list of those pairs.

    The request is still checked, rendered and compiled as usual.
    """
    make, requests = Task.of_messages, []

    def scripted(runtime, messages, options, *rest):
        task = make(runtime, messages, options, *rest)
        requests.append((messages, options))
        return replace(task, grammar=runtime.grammars.of_text(answer(messages, options)))

    with patch.object(Task, "of_messages", staticmethod(scripted)):
        yield requests
