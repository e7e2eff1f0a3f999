"""Times the rewriting of a 100-line file with one small change: python rewrite_speed.py MODEL

The file is the beginning of Python's own bisect module. Plain decoding is timed over the first
200 tokens only, which flatters it a little.
"""

import bisect
import difflib
import inspect
import sys

import draftline

source = "".join(inspect.getsourcelines(bisect)[0][:100])
task = "Rename the function `insort_right` to `insert_after`. Reply with the whole file, complete."
messages = [{"role": "user", "content": f"```python\n{source}```\n\n{task}"}]
options = {"enable_thinking": False, "max_tokens": 1200}

with draftline.Model(sys.argv[1], draft="ngram") as model:
    print(model.description)
    replies = {
        "prediction": model.session().chat(messages, prediction=source, **options),
        "lookup alone": model.session().chat(messages, **options),
        "plain": model.session(draft=False).chat(messages, **options | {"max_tokens": 200}),
    }
first = replies["prediction"]
for name, reply in replies.items():
    assert reply.tokens == first.tokens[: len(reply.tokens)]
    speed = f"{reply.stats.tokens_per_second:.1f} tokens/s"
    print(f"{name}: {len(reply.tokens)} tokens, {reply.stats.passes} passes, {speed}")
print(f"finish_reason: {first.finish_reason}")
print(*difflib.unified_diff(source.splitlines(), first.text.splitlines(), n=0), sep="\n")
