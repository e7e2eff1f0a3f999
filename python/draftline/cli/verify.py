"""`draftline verify`: runs the checks of `audit` on the user's own model, drafter and device."""

import argparse
import json

import draftline
from draftline.cli.options import add_model_options, at_least, drafter_name, load_model, summarize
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
    add("--json", action="store_true", help="print the results as JSON")
    add_model_options(parser)
    parser.set_defaults(handler=_verify)


def _verify(arguments: argparse.Namespace) -> int:
    from draftline.audit import Check, audit, compare_with_cpu, output_digest  # needs NumPy

    def show(line: str) -> None:
        if not arguments.json:
            print(line, flush=True)

    def report(check: Check) -> dict[str, str]:
        result = check.mismatch and f"MISMATCH: {check.mismatch}"
        show(f"  {check.name:27} {result or f'{check.outcome}  ({check.note})'}")
        outcome = "mismatch" if check.mismatch else check.outcome
        return {"name": check.name, "outcome": outcome, "note": check.mismatch or check.note}

    options = {name: vars(arguments)[name] for name in ("max_tokens", "temperature", "seed")}
    with load_model(arguments) as model:
        prompt = _prompt(model, arguments.prompt)
        show(summarize(model))
        audited = audit(model, prompt, draft_tokens=arguments.draft_tokens, **options)
        checks = [*map(report, audited), report(compare_with_cpu(model, prompt, arguments.threads))]
        digest = output_digest(model, prompt, **options)
    failures = sum(check["outcome"] == "mismatch" for check in checks)
    show(f"Fingerprint {model.fingerprint}, digest {digest}")
    show(f"FAILED {failures} of the checks." if failures else "All identical, bit for bit.")
    if arguments.json:
        results = {
            "passed": not failures,
            "digest": digest,
            "fingerprint": model.fingerprint,
            "version": draftline.__version__,
            "model": model.runtime.name,
            "model_digest": model.runtime.identity.model,
            "build_digest": model.runtime.identity.build,
            "draft": drafter_name(model),
            "device": model.description,
        }
        print(json.dumps(results | options | {"checks": checks}, indent=2))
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
