"""`draftline verify`: checks the promise on the user's own model, drafter and device."""

import argparse

from draftline.cli.options import add_model_options, at_least, load_model, summarize
from draftline.errors import TemplateError
from draftline.model import Model

_PROMPT = "Explain how a hash table works, and what happens when two keys collide."
_PROMPT_IDS = 24


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "check that drafting, batching and reuse change no bit of a model's output"
    parser = commands.add_parser("verify", help=summary, description=summary)
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="default: a built-in one")
    add("-n", "--max-tokens", type=at_least(2), default=96, metavar="N", help="default: 96")
    add("--temperature", type=float, default=0.8, metavar="T", help="when sampling (default: 0.8)")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add_model_options(parser)
    parser.set_defaults(handler=_verify)


def _verify(arguments: argparse.Namespace) -> int:
    from draftline.audit import audit

    with load_model(arguments) as model:
        prompt = _prompt(model, arguments.prompt)
        print(summarize(model))
        failures = 0
        for check in audit(
            model,
            prompt,
            max_tokens=arguments.max_tokens,
            temperature=arguments.temperature,
            seed=arguments.seed,
            draft_tokens=arguments.draft_tokens,
        ):
            failures += check.mismatch is not None
            verdict = f"MISMATCH: {check.mismatch}" if check.mismatch else f"same  ({check.note})"
            print(f"  {check.name:27} {verdict}", flush=True)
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
