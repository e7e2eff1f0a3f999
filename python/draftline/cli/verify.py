"""`draftline verify`: runs the checks of `audit` on the user's own model, drafter and device."""

import argparse

from draftline.cli.options import add_model_options, at_least, load_model, summarize
from draftline.errors import TemplateError
from draftline.model import Model

_PROMPT = "Explain how a hash table works, and what happens when two keys collide."
_PROMPT_IDS = 24


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "check that drafting, batching and reuse change no bit, and CUDA against the CPU"
    parser = commands.add_parser("verify", help=summary, description=summary)
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="default: a built-in one")
    add("-n", "--max-tokens", type=at_least(2), default=96, metavar="N", help="default: 96")
    add("--temperature", type=float, default=0.8, metavar="T", help="when sampling (default: 0.8)")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add_model_options(parser)
    parser.set_defaults(handler=_verify)


def _verify(arguments: argparse.Namespace) -> int:
    from draftline.audit import Check, audit, compare_with_cpu  # which imports NumPy

    def fails(check: Check) -> bool:
        result = check.mismatch and f"MISMATCH: {check.mismatch}"
        print(f"  {check.name:27} {result or f'{check.outcome}  ({check.note})'}", flush=True)
        return check.mismatch is not None

    names = ("max_tokens", "temperature", "seed", "draft_tokens")
    with load_model(arguments) as model:
        prompt = _prompt(model, arguments.prompt)
        print(summarize(model))
        failures = sum(map(fails, audit(model, prompt, **{n: vars(arguments)[n] for n in names})))
        failures += fails(compare_with_cpu(model, prompt, arguments.threads))
    print(f"FAILED {failures} of the checks." if failures else "All identical, bit for bit.")
    return 1 if failures else 0


def _prompt(model: Model, text: str | None) -> list[int]:
    if text is None and not model.has_tokenizer:
        from draftline.bench.steps import arbitrary_ids

        return arbitrary_ids(min(_PROMPT_IDS, model.context // 2), model.vocabulary)
    text = _PROMPT if text is None else text
    try:
        return model.tokenizer.encode_chat([{"role": "user", "content": text}])
    except TemplateError:  # a base model; any tokens serve this purpose
        return model.tokenizer.encode_prompt(text)
