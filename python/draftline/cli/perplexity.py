"""`draftline perplexity`: scores a text, and compares two files of one model."""

import argparse
import json
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from draftline import _core
from draftline.cli.display import print_table
from draftline.cli.options import add_target_options, at_least, place_model
from draftline.draft_options import DraftOptions
from draftline.hub.resolve import resolve_target
from draftline.text.records import decode_text

_BUFFERS = 2 << 30  # a generous guess at a model's buffers and KV cache


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "measure perplexity on a text, or the KL divergence from another file of the model"
    parser = commands.add_parser("perplexity", help=summary, description=summary)
    add = parser.add_argument
    add("text", type=Path, metavar="TEXT", help="a UTF-8 file, or - for stdin")
    add("--against", metavar="MODEL", help="the reference, such as the unquantized model")
    add("--context", type=at_least(4), default=512, metavar="N", help="tokens in a window (512)")
    add("--limit", type=at_least(1), metavar="N", help="use only the first N windows")
    add("--json", action="store_true", help="print the results as JSON")
    add_target_options(parser)
    parser.set_defaults(handler=_perplexity)


def _gpu_shares(arguments: argparse.Namespace) -> list[int | None]:
    """Caps for the model and the reference, or the first might leave the second no memory."""
    if arguments.against is None or arguments.device == "cpu" or _core.cuda_unavailable_reason():
        return [None, None]
    paths = resolve_target(arguments.model, arguments.lora), resolve_target(arguments.against)
    device = _core.DeviceOptions("cuda", gpu_memory=arguments.gpu_memory)
    free = _core.fit(device, paths[0], None).free_bytes
    needs = [_core.describe(_core.GgufFile(path)).cuda_weight_bytes + _BUFFERS for path in paths]
    return [free * need // sum(needs) for need in needs]


def _perplexity(arguments: argparse.Namespace) -> int:
    import numpy as np
    from tqdm import tqdm

    from draftline import perplexity

    text, size = _read(arguments.text), arguments.context
    place = partial(place_model, arguments, draft=None, options=DraftOptions())
    own, others = _gpu_shares(arguments)
    with ExitStack() as stack:
        model = stack.enter_context(place(arguments.model, lora=arguments.lora, gpu_memory=own))
        windows = perplexity.cut_windows(model, text, size)[: arguments.limit]
        session, reference = model.session(size), None
        if arguments.against is not None:
            other = stack.enter_context(place(arguments.against, kv_cache="f16", gpu_memory=others))
            perplexity.check_comparable(model, other, text)
            reference = other.session(size)
        start = time.perf_counter()
        scores = [
            perplexity.compare(session, reference, window)
            if reference
            else perplexity.score(session, window)[None]
            for window in tqdm(windows, unit="window", leave=False, disable=None)
        ]
        columns = np.concatenate(scores, axis=1)
        results: dict[str, Any] = {
            "model": arguments.model or model.runtime.name,  # as typed, with its quantization
            "lora": arguments.lora,
            "kv_cache": arguments.kv_cache,
            "device": model.description,
            "fingerprint": model.fingerprint,
            "windows": len(windows),
            "context": size,
            "scored_tokens": columns.shape[1],
            "seconds": time.perf_counter() - start,
            "perplexity": asdict(perplexity.perplexity(columns[0])),
        }
        if reference:
            results["against"] = arguments.against
            results |= asdict(perplexity.summarize_comparison(columns))
    print(json.dumps(results, indent=2)) if arguments.json else _print(results)
    return 0


def _read(path: Path) -> str:
    piped = str(path) == "-"
    text = decode_text(sys.stdin.buffer.read() if piped else path.read_bytes(), path)
    return text.replace("\r\n", "\n").removesuffix("\n")  # llama-perplexity drops it too


def _print(results: dict[str, Any]) -> None:
    def estimate(key: str, form: str) -> str:
        return f"{results[key]['value']:{form}} +/- {results[key]['error']:{form}}"

    name = results["model"] + f" --lora {results['lora']}" * bool(results["lora"])
    name += f" --kv-cache {results['kv_cache']}" * (results["kv_cache"] != "f16")
    rows = [("perplexity", f"{estimate('perplexity', '.4f')} for {name}")]
    if "against" in results:
        tail = "median {kl_median:.6f}, 99% below {kl_99th_percentile:.6f}, most {kl_most:.6f}"
        rows += [
            ("against", f"{estimate('reference_perplexity', '.4f')} for {results['against']}"),
            ("KL divergence", f"{estimate('kl_divergence', '.6f')}; {tail.format(**results)}"),
            ("same top token", estimate("same_top_token", ".2%")),
        ]
    windows = "{windows} window" + "s" * (results["windows"] > 1)
    scope = "{scored_tokens:,} tokens in " + windows + " of {context}, in {seconds:.1f} s"
    print_table([*rows, ("scored", f"{scope.format(**results)} on {results['device']}")])
