"""From a model's name to a GGUF file on this machine, downloading and converting if need be.

`adapters`, `download` and `checkpoints` are slow to import, so they are imported when needed.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from draftline import _core
from draftline.convert.config import check_file
from draftline.convert.quant_names import parse_quant
from draftline.errors import Error
from draftline.hub import cache, ollama
from draftline.hub.gguf_names import DRAFTER_KINDS, TARGET_KINDS, choose_gguf

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_QUANT = "Q8_0"  # of a checkpoint on the hub

_HUB_NAME = re.compile(
    r"(?P<host>hf://|(https?://)?(www\.)?(hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(:(?P<quant>\w[\w./-]*))?"
    r"(?(host)(/(tree|blob|resolve)/main(/(?P<file>[^?]+\.gguf))?)?/?(\?.*)?)",
    re.ASCII,
)


def resolve_target(
    name: str | os.PathLike[str] | None, lora: str | os.PathLike[str] | None = None
) -> Path:
    """The GGUF file for a GGUF path, "folder[:QUANT]", a hub or Ollama name, or the default.

    With `lora`, it is a copy into which that adapter is merged.
    """
    if lora is not None:
        from draftline.hub.adapters import resolve_adapted

        return resolve_adapted(name, lora)
    return _resolve(f"hf.co/{DEFAULT_MODEL}" if name is None else name, target=None)


def resolve_draft(name: str | os.PathLike[str], target: Path) -> Path:
    """Like `resolve_target`, for a drafter of the GGUF file `target`."""
    return _resolve(name, Path(target))


def cached_draft(name: str, target: Path) -> Path | None:
    """Like `resolve_draft` for a hub name, but only if nothing need be downloaded or converted."""
    return _HubModel(*parse_hub_name(name)).cached(target)


def repository_of(name: str | os.PathLike[str] | None) -> str | None:
    """The repository that `resolve_target` takes a model from; None for one on this machine."""
    if name is None:
        return DEFAULT_MODEL
    if isinstance(name, str) and not local_path(name).exists() and not ollama.find(name):
        with suppress(FileNotFoundError):
            return parse_hub_name(name)[0]
    return None


def resolve_checkpoint(name: str) -> Path:
    """The safetensors folder for a path, or for a hub name, which is downloaded."""
    if (path := local_path(name)).exists():
        return path
    repository, quant = local_checkpoint(name) or parse_hub_name(name)
    if quant:
        raise ValueError(f"name the checkpoint as {repository}, and its quantization with --quant")
    from draftline.hub.download import Snapshot, fetch

    return fetch(str(repository), Snapshot.download_checkpoint)


def local_path(name: str | os.PathLike[str]) -> Path:
    """Expands "~" as a shell does, which leaves "~word" alone if there is no such user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises instead)


def local_checkpoint(name: object) -> tuple[Path, str | None] | None:
    """The folder and the quantization, if `name` is "folder[:QUANT]"."""
    if not (isinstance(name, str | os.PathLike) and name):
        return None
    if (path := local_path(name)).exists():
        return (path, None) if path.is_dir() else None
    stem, colon, suffix = path.name.rpartition(":")
    folder = path.parent / stem  # the stem is empty in "folder/:Q8_0", as a shell completes it
    named = colon and os.fspath(name) != f":{suffix}"
    return (folder, parse_quant(suffix)) if named and folder.is_dir() else None


def _resolve(name: str | os.PathLike[str], target: Path | None) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"a model is a path or a hub name, got {type(name).__name__}")
    if name == "":
        raise ValueError("a model's name must not be empty")
    if local := local_checkpoint(name):
        return _resolve_folder(*local, target)
    if (path := local_path(name)).exists():
        if path.suffix == ".safetensors":
            raise ValueError(f"{path} is only part of a checkpoint; give the folder that holds it")
        check_file(path)  # `git clone` leaves a pointer in place of a GGUF file too
        return path
    if isinstance(name, str) and (stored := ollama.find(name)):
        return stored.open()
    return _resolve_hub_name(*parse_hub_name(name), target)


def parse_hub_name(name: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The repository, and the quantization or file name, in a name that is no local path."""
    if not (match := isinstance(name, str) and _HUB_NAME.fullmatch(name)):
        raise FileNotFoundError(
            f"{name} does not exist, and is not a hub name (owner/repo, or its main branch's URL) "
            "or a model that Ollama has pulled; `draftline list` shows the models on this machine"
        )
    # A mistyped path can have the form of a hub name, and must not be sent to the hub.
    path = Path(match["repo"])
    if not match["host"] and (path.suffix in (".gguf", ".safetensors") or path.parent.is_dir()):
        raise FileNotFoundError(f"{name} does not exist; if it is on the hub, write hf.co/{name}")
    quant = unquote(match["quant"] or match["file"] or "latest").upper()
    return match["repo"], None if quant == "LATEST" else quant  # Ollama's tag for the default


def _resolve_folder(source: Path, quant: str | None, target: Path | None) -> Path:
    if any(source.glob("*.gguf")) and not (source / "config.json").exists():
        raise FileNotFoundError(f"{source} has no config.json; for a GGUF model, name its file")
    from draftline.hub.checkpoints import resolve_folder

    return resolve_folder(source, quant, target)


class _HubModel:
    """Where the cache keeps what a hub name means. A drafter's depends on its `target`."""

    def __init__(self, name: str, quant: str | None) -> None:
        self.folder, self._tag = cache.repository_folder(name), quote(quant or "default", safe="")
        self.prefix = f"{quote(quant or DEFAULT_QUANT, safe='')}-"

    def record(self, target: Path | None) -> Path:
        """Lists the parts of a GGUF model, so that later loads need no network."""
        return self.folder / f"{self._tag}{'.draft' if target else ''}.json"

    def converted(self, target: Path | None) -> Path:
        key = cache.digest(cache.target_key(target))
        return self.folder / f"{self.prefix}{cache.VERSION}-{key}.gguf"

    def cached(self, target: Path | None) -> Path | None:
        conversions = filter(cache.is_whole, map(self.converted, (None, target)))
        return cache.recorded_model(self.record(target)) or next(conversions, None)


def _resolve_hub_name(name: str, quant: str | None, target: Path | None) -> Path:
    model = _HubModel(name, quant)
    if cached := model.cached(target):
        return cached
    folder, record = model.folder, model.record(target)

    from draftline.hub import checkpoints
    from draftline.hub.download import Snapshot, fetch

    def pick(snapshot: Snapshot) -> Path:
        """The GGUF model's first part, or else the checkpoint's folder."""
        files = () if snapshot.has_checkpoint and not quant else snapshot.files
        kinds = DRAFTER_KINDS if target else TARGET_KINDS
        if not (parts := choose_gguf(name, files, quant, kinds, snapshot.has_checkpoint)):
            parse_quant(quant or DEFAULT_QUANT)
            return snapshot.download_checkpoint()
        here = all(snapshot.is_at(folder, part) for part in parts)  # version 1 downloaded here
        home = folder if here and snapshot.revision else snapshot.download(parts)
        if snapshot.revision:  # a choice among only the files on disk is not kept
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                record.write_text(json.dumps([str(home.absolute() / part) for part in parts]))
        return home / parts[0]

    outdated = [path for path in cache.outdated(folder, model.prefix) if _fits(path, target)]
    try:
        if (source := fetch(name, pick, folder)).is_file():
            return source
        target = target if checkpoints.is_block_drafter(source) else None
        output, recipe = model.converted(target), quant or DEFAULT_QUANT
        return checkpoints.convert_once(name, source, output, recipe, target, outdated)
    except (Error, OSError) as error:
        return cache.fall_back(outdated, error)


def _fits(conversion: Path, target: Path | None) -> bool:
    """Whether a conversion is an ordinary model, or a block drafter with `target`'s tokens."""
    if not _core.is_block_drafter(conversion):
        return True
    ours, key = _core.GgufFile(conversion).metadata(), "tokenizer.ggml.tokens"
    return target is not None and ours.get(key) == _core.GgufFile(target).metadata().get(key)
