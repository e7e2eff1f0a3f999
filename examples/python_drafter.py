"""Drafts with a Python function, which here guesses that a reply will repeat an earlier one.

python examples/python_drafter.py [MODEL]
"""

import sys

import draftline

messages = [{"role": "user", "content": "Write a Python function that reverses a string."}]

with draftline.Model(sys.argv[1] if len(sys.argv) > 1 else None, draft=None) as model:
    earlier = model.session()
    plain = earlier.chat(messages, max_tokens=64)
    remembered = earlier.tokens

    def draft(ids: list[int]) -> list[int]:
        """Takes the ids so far, and returns those that it expects next. It is free to be wrong."""
        return remembered[len(ids) :]

    drafted = model.session(draft=draft, draft_tokens=7).chat(messages, max_tokens=64)
    print(drafted.text)
    print(f"[{drafted.stats.passes} passes instead of {plain.stats.passes}]")
    print("Same as plain:", drafted.tokens == plain.tokens)
