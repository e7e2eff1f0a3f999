"""Runs two small tasks through lm-eval's `local-completions` and `hf` back ends, and compares them.

    pip install "lm-eval[api]" accelerate
    PYTHONPATH=tests python tests/tools/lm_eval_check.py [HuggingFaceTB/SmolLM2-135M-Instruct]

The server runs the model in F16, and transformers in float32. The items are model-written.
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval
import numpy as np

from support.servers import Server

NEAR_TIE = 0.1  # nats between the two best choices
CAPITALS = """France Paris, Japan Tokyo, Egypt Cairo, Canada Ottawa, Peru Lima, Kenya Nairobi,
Norway Oslo, Austria Vienna, Cuba Havana, Thailand Bangkok, Portugal Lisbon, Iceland Reykjavík"""
OPPOSITES = """hot cold, tall short, early late, heavy light, empty full, wet dry, loud quiet,
rich poor, wide narrow, brave cowardly, ancient modern, smooth rough"""
PRODUCTS = ", ".join(f"{n}×{n + 3} {n * (n + 3)}" for n in range(2, 14))  # noqa: RUF001


def items():
    for question, table in (
        ("What is the capital of {}?", CAPITALS),
        ("What is the opposite of {}?", OPPOSITES),
        ("What is {}?", PRODUCTS),
    ):
        subjects, answers = zip(*(pair.split() for pair in table.split(",")), strict=True)
        for i, subject in enumerate(subjects):
            choices = sorted(answers[(i + step) % len(answers)] for step in range(4))
            text = f"Question: {question.format(subject)}\nAnswer:"
            yield {"text": text, "choices": choices, "gold": choices.index(answers[i])}


def tasks(folder):
    (data := folder / "items.jsonl").write_text("\n".join(map(json.dumps, items())))
    files = {"data_files": {"test": str(data)}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    common["doc_to_text"] = "text"
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_target": "gold"}
    choose |= {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]}
    write = {"task": "write", "output_type": "generate_until", "doc_to_target": "{{choices[gold]}}"}
    write["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 10, "do_sample": False}
    return [common | choose, common | write | {"metric_list": [{"metric": "exact_match"}]}]


def evaluate(back_end, arguments):
    """The log-likelihoods, [item, choice], and the generated texts."""
    with tempfile.TemporaryDirectory() as folder:
        samples = lm_eval.simple_evaluate(
            back_end, arguments, tasks(Path(folder)), batch_size=16, device="cpu", bootstrap_iters=0
        )["samples"]
    scores = [[score for score, _ in sample["filtered_resps"]] for sample in samples["choose"]]
    return np.array(scores), [sample["filtered_resps"][0] for sample in samples["write"]]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with Server({"threads": 1}, f"{name}:F16") as server:
        arguments = {"model": name, "base_url": f"{server.url}/completions"}
        ours, our_texts = evaluate("local-completions", arguments)
    theirs, their_texts = evaluate("hf", {"pretrained": name, "dtype": "float32"})
    agree, margins = ours.argmax(1) == theirs.argmax(1), np.diff(np.sort(theirs))[:, -1]
    print(f"{agree.sum()} of {len(agree)} choices agree")
    print(f"log-likelihoods differ by at most {np.abs(ours - theirs).max():.4f}")
    print(f"{sum(map(str.__eq__, our_texts, their_texts))} of {len(our_texts)} texts agree")
    assert (agree | (margins < NEAR_TIE)).all()


if __name__ == "__main__":
    main(*sys.argv[1:])
