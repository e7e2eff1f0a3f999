"""Streams a chat of two turns. The second reuses what the session computed for the first.

python examples/chat.py [MODEL]
"""

import sys

import draftline

with draftline.Model(sys.argv[1] if len(sys.argv) > 1 else None) as model:
    session = model.session()
    messages = []
    for question in ("Why is the sky blue?", "And why are sunsets red?"):
        print(f"> {question}")
        messages.append({"role": "user", "content": question})
        stream = session.stream(messages, max_tokens=512)
        for chunk in stream:
            print(chunk.text, end="", flush=True)
        messages.append(stream.reply.message)
        stats = stream.reply.stats
        print(f"\n[{stats.acceptance_length:.2f} tokens a pass, {stats.reused_tokens} reused]")
