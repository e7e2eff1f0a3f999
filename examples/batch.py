"""Answers several prompts at once. Each gets the reply that it would get alone.

python examples/batch.py [MODEL]
"""

import sys

import draftline

questions = ["Name three prime numbers.", "What is a mutex?", "Write a haiku about rain."]
prompts = [[{"role": "user", "content": question}] for question in questions]
options = {"max_tokens": 48, "temperature": 0.7, "seed": 1}

with draftline.Model(sys.argv[1] if len(sys.argv) > 1 else None) as model:
    replies = model.generate_batch(prompts, **options)
    for question, reply in zip(questions, replies, strict=True):
        print(f"> {question}\n{reply.content}\n")

    alone = model.session(draft=False).chat(prompts[-1], **options | {"seed": replies[-1].seed})
    print("Same as alone:", alone.tokens == replies[-1].tokens)
