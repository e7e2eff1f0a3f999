"""Chooses the GGUF model that "owner/repo:QUANT" means, from the repository's file names alone."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from draftline.errors import HubError

_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")  # for a name with no :QUANT
_SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_QUANT_WORD = re.compile(r"[it]?q\d|b?fp?(16|32)|(mx|nv)fp4")
# The kinds of file that can be a target and a drafter, in order of preference.
TARGET_KINDS = ("model", "model with mtp")
DRAFTER_KINDS = ("block drafter", *TARGET_KINDS)


def kind_of(file: str) -> str:
    """Classes a file by the whole words of its name and their places, as publishers use them."""
    path = PurePosixPath(file.lower())
    words = re.split(r"[\W_]+", path.name)
    quantized = any(map(_QUANT_WORD.fullmatch, words))
    # m-imatrix.gguf is an importance matrix, and m-imatrix-Q4_K_M.gguf a model made with one.
    if "mmproj" in words or words[0] == "imatrix" or ("imatrix" in words and not quantized):
        return "no model"
    if {"dflash", "dflash2", "dspark"} & {*words, path.parent.name}:
        return "block drafter"
    if words[0] == "mtp" or "eagle3" in words:
        return "draft head"
    return "model with mtp" if "mtp" in (*words, path.parent.name) else "model"


def choose_gguf(
    name: str, files: Collection[str], quant: str | None, kinds: Collection[str], optional: bool
) -> list[str]:
    """The parts of the chosen model, in order. If none fits: [] if `optional`, else HubError."""
    models = _first_parts(files)
    groups = [group for kind in kinds if (group := [m for m in models if kind_of(m) == kind])]
    # Any kind will do if the user spells it out (":mtp-m-Q8_0"), or if there is no other.
    if (quant and kind_of(quant) != "model") or not (groups or optional):
        groups = [list(models)]
    for group in groups if quant else groups[:1]:
        for wanted in (quant,) if quant else _PREFERRED_QUANTS:
            matches = group if not quant and len(group) == 1 else _matching(group, wanted)
            if len(matches) > 1:
                raise HubError(
                    f"{name}:{wanted} could be any of {', '.join(matches)}; "
                    "give more of the file's name after the colon"
                )
            if matches:
                return _parts(name, files, models[matches[0]])
    if optional:
        return []
    if not models:
        raise HubError(f"{name} has neither GGUF files nor a safetensors checkpoint")
    problem = f"has no {quant} model" if quant else "has several files"
    raise HubError(f"{name} {problem}; name one after a colon: {', '.join(models)}")


def _matching(models: list[str], quant: str) -> list[str]:
    """The models named `quant`, or else those with it as whole words in their name.

    An underscore continues a word, so Q4_K does not match Q4_K_M, nor does F16 match BF16.
    """
    quant = _SPLIT_SUFFIX.sub("", quant.lower()).removesuffix(".gguf")
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)")
    return (
        [model for model in models if model.lower() == quant]
        or [model for model in models if model.lower().endswith(f"/{quant}")]
        or [model for model in models if word.search(model.lower())]
    )


def part_names(first: str) -> list[str]:
    """The files of a model that may be split, from the name of its first."""
    if (split := _SPLIT_SUFFIX.search(first)) is None:
        return [first]
    numbers = range(1, max(int(split[2]), 1) + 1)
    return [_SPLIT_SUFFIX.sub(f"-{number:05}-of-{split[2]}", first) for number in numbers]


def tags(files: Collection[str]) -> dict[str, str]:
    """The first part of each model, by the shortest tag that means it: usually its quantization."""
    models, found = _first_parts(files), {}
    for model, first in models.items():
        quant = re.split("[-./]", model)[-1]
        alone = kind_of(model) in TARGET_KINDS and _QUANT_WORD.match(quant.lower())
        rivals = [other for other in models if kind_of(other) in TARGET_KINDS]
        found[quant if alone and _matching(rivals, quant) == [model] else model] = first
    return found


def _first_parts(files: Collection[str]) -> dict[str, str]:
    """Each model's first part, by its path less part number and suffix."""
    models: dict[str, str] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and kind_of(file) != "no model":
            models.setdefault(_SPLIT_SUFFIX.sub("", file).removesuffix(".gguf"), file)
    return models


def _parts(name: str, files: Collection[str], first: str) -> list[str]:
    parts = part_names(first)
    if missing := [part for part in parts if part not in files]:
        raise HubError(f"{name} lacks {missing[0]}, a part of a split model")
    return parts
