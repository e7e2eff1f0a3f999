"""Mean KL divergence from float32 transformers, of draftline and of llama.cpp on the same files.

    python tests/tools/divergence.py smol-Q8_0.gguf smol-Q4_K_M.gguf smol-Q4_0.gguf

The text is the float32 model's own greedy answers to a few prompts. Exits with 1 if draftline
diverges more than 1.25 times as far as llama.cpp, which needs the `bench` extra.
"""

import argparse

import llama_cpp
import numpy as np
import torch
import transformers

import draftline
from draftline.bench.decoding import BUILT_IN_PROMPTS
from draftline.hub.resolve import DEFAULT_MODEL

ALLOWED_RATIO = 1.25


def reference_answers(name, tokens):
    """For each prompt: its ids with the answer's, and the logits that chose the answer's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt in BUILT_IN_PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt.text}],
            add_generation_prompt=True,
            return_tensors="pt",
        )
        answer = model.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        yield answer.sequences[0, :-1].tolist(), torch.cat(answer.logits)


def mean_divergence(answers, logits_of):
    rows = []
    for ids, expected in answers:
        actual = torch.from_numpy(np.array(logits_of(ids)[-len(expected) :]))
        p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
        rows.append((p.exp() * (p - q)).sum(-1))
    return torch.cat(rows).mean().item()


def ours(path, answers, device):
    with draftline.Model(path, None, device) as model:
        return mean_divergence(answers, lambda ids: model.session().eval(ids))


def theirs(path, answers):
    model = llama_cpp.Llama(path, n_ctx=1024, logits_all=True, verbose=False)

    def logits_of(ids):
        model.reset()
        model.eval(ids)
        return model.scores[: len(ids)]

    return mean_divergence(answers, logits_of)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", help="GGUF files of the reference model")
    parser.add_argument("--reference", default=DEFAULT_MODEL, help="a hub name or folder")
    parser.add_argument("--tokens", type=int, default=100, help="per answer")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    answers = list(reference_answers(arguments.reference, arguments.tokens))
    print(f"{sum(len(logits) for _, logits in answers)} tokens")
    ratios = []
    for path in arguments.files:
        own, peer = ours(path, answers, arguments.device), theirs(path, answers)
        ratios.append(own / peer)
        print(f"{path}: draftline {own:.5f}, llama.cpp {peer:.5f}, ratio {ratios[-1]:.2f}")
    return int(max(ratios) > ALLOWED_RATIO)


if __name__ == "__main__":
    raise SystemExit(main())
