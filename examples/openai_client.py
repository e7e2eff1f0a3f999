"""Streams a reply from `draftline serve` through OpenAI's client.

python examples/openai_client.py [URL]
"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
events = OpenAI(base_url=url, api_key="unused").chat.completions.create(
    model="any",
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    max_tokens=96,
    seed=1,
    stream=True,
    stream_options={"include_usage": True},
)
for event in events:
    if event.choices:
        print(event.choices[0].delta.content or "", end="", flush=True)
    if event.usage:
        accepted = event.usage.completion_tokens_details.accepted_prediction_tokens
        print(f"\n[{event.usage.completion_tokens} tokens, {accepted} of them drafted]")
