"""Finds the best drafter for a target: what `draft="auto"` and `draft="mtp"` mean.

Only a target that came from the hub causes a download. A drafter that cannot be had is noted and
passed over, and the hub is not asked for it again for a day.
"""

import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from draftline import _core
from draftline.errors import Error, UnsupportedError
from draftline.hub import cache
from draftline.hub.drafter_table import TABLE, Entry, Kind
from draftline.hub.resolve import cached_draft, resolve_draft

BUNDLED_DRAFTERS = Path(__file__).parent.parent / "drafters"

Drafter = Path | Literal["mtp", "ngram"]  # "mtp" is the head inside the target's file

_RETRY_SECONDS = 24 * 3600
_ALL_KINDS: tuple[Kind, ...] = ("block", "mtp", "model")
# The words that mark a sidecar's file name, in order of preference for a dense target.
_SIDECAR_WORDS: dict[str, Kind] = {
    **dict.fromkeys(("drafter", "dflash2", "dspark", "dflash"), "block"),
    **dict.fromkeys(("mtp", "assistant"), "mtp"),
}
_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q(\d)(?:_[a-z0-9]+)*|b?fp?(16|32)|(?:mx|nv)fp(4))\b")
_NOT_A_NAME = re.compile(r"gguf|ud|b\d+|block\d+")  # a format, a publisher's recipe, a block size


class DrafterSearch:
    """The drafters of one target. `notes` tells the user of those that were passed over."""

    def __init__(self, target: Path, repository: str | None = None, device: str = "auto") -> None:
        """`repository` is the hub's, if the target came from there."""
        self._path, self._repository, self._device = target, repository, device
        self._shape = _core.describe(target)  # which reports a faulty file as loading it would
        self._file = _core.GgufFile(target)
        keys = self._file.metadata()
        self._is_moe = bool(keys.get(f"{self._shape.architecture}.expert_count"))
        base = re.compile(r"general\.(name|base_model\.\d+\.(name|repo_url))")
        names = [target.name, repository, *(keys[key] for key in keys if base.fullmatch(key))]
        self._names = [_words(name.rpartition("/")[2]) for name in names if isinstance(name, str)]
        self.notes: list[str] = []

    def candidates(self, kinds: Collection[Kind] = _ALL_KINDS) -> Iterator[Drafter]:
        """Best first. Each is downloaded only when the one before has been turned down."""
        if self._shape.role != "target":
            return
        embedded = "mtp" in kinds and _core.has_mtp_head(self._file)
        # Each further draft makes a mixture of experts read more of them, so a short chain of
        # likely drafts beats a block.
        embedded_first = embedded and (self._is_moe or "block" not in kinds)
        beside = self._best_sidecars(self._files_beside(), kinds)
        yield from (path for path in map(Path, beside) if self._is_sidecar(path))
        if "block" in kinds:
            yield from filter(self._is_trained_for, sorted(BUNDLED_DRAFTERS.glob("*.gguf")))
        if embedded_first:
            yield "mtp"
        if found := self._from_repository(kinds):
            yield found
        entries = (entry for entry in TABLE if entry.kind in kinds and self._suits(entry))
        yield from filter(None, map(self._from_table, entries))
        if embedded and not embedded_first:
            yield "mtp"

    def first(self, kind: Kind) -> Drafter:
        """The best drafter of one kind. Raises UnsupportedError if there is none."""
        for found in self.candidates([kind]):
            return found
        what = "MTP head" if kind == "mtp" else "block drafter"
        problem = f"found no {what} for {cache.display_name(self._path)}"
        raise UnsupportedError("; ".join([problem, *self.notes]))

    def _files_beside(self) -> list[str]:
        """Publishers may put each quantization of the target in a folder, and heads in MTP/."""
        folder = self._path.absolute().parent
        folders = [folder, folder.parent] if _QUANT.search(folder.name.lower()) else [folder]
        files = (
            path for f in folders for glob in ("*.gguf", "MTP/*.gguf") for path in f.glob(glob)
        )
        return [str(path) for path in files if path.name != self._path.name]

    def _best_sidecars(self, files: Iterable[str], kinds: Collection[Kind]) -> list[str]:
        """Those named as sidecars of this target: by kind, then by closeness in bits a weight."""
        marks = [word for word, kind in _SIDECAR_WORDS.items() if kind in kinds]
        marks.sort(key=lambda word: self._is_moe and _SIDECAR_WORDS[word] != "mtp")
        ranked = []
        for file in files:
            words = _words(name := PurePosixPath(file).name)
            rank = next((rank for rank, word in enumerate(marks) if word in words), None)
            # A fine-tune's name often adds words to its base model's.
            named = "drafter" in words or self._is_named(words - _SIDECAR_WORDS.keys())
            if rank is not None and named and file.endswith(".gguf"):
                ranked.append((rank, abs(_bits(name) - _bits(self._path.name)), file))
        return [file for *_, file in sorted(ranked)]

    def _is_named(self, words: set[str]) -> bool:
        return any(words <= name for name in self._names)

    def _is_sidecar(self, path: Path, needs_name: bool = True) -> bool:
        """A folder may hold many models' drafters, and m-MTP.gguf is often a whole model."""
        from draftline.fingerprint import recorded_target

        try:
            file = _core.GgufFile(path)
            if recorded_target(file.metadata()):
                return self._is_trained_for(path)
            only_drafts = _core.is_block_drafter(file) or _core.is_mtp_sidecar(file)
            words = _words(path.name) - _SIDECAR_WORDS.keys()
            return only_drafts and self._is_named(words) and bool(words or not needs_name)
        except (Error, OSError) as error:
            self.notes.append(f"passed over a drafter: {error}")
            return False

    def _is_trained_for(self, drafter: Path) -> bool:
        from draftline.fingerprint import is_trained_for

        keys = _core.GgufFile(drafter).metadata()
        fits = keys.get("dflash.embedding_length") == self._shape.hidden_size
        return fits and is_trained_for(keys, self._file)

    def _from_repository(self, kinds: Collection[Kind]) -> Path | None:
        if (name := self._repository) is None or cache.title(self._path):
            return None  # a conversion's repository has no GGUF files of its quantization

        def download() -> Path | None:
            from draftline.hub.download import Snapshot, fetch

            def pick(snapshot: Snapshot) -> Path:
                # A sidecar is a fraction of the target's size, unlike a whole model with its head.
                most = sum(tensor.nbytes for tensor in self._file.tensors()) / 2
                small = [file for file, size in snapshot.files.items() if (size or 0) < most]
                best = [f for f in self._best_sidecars(small, kinds) if "-of-" not in f][:1]
                return snapshot.download(best).joinpath(*best)

            found = fetch(name, pick)
            return found if found.is_file() and self._is_sidecar(found, needs_name=False) else None

        return self._remembered(f"a sidecar in {name}", (str(self._path), *kinds), download)

    def _suits(self, entry: Entry) -> bool:
        shape = (self._shape.layers, self._shape.hidden_size, self._shape.vocabulary)
        if entry.architecture != self._shape.architecture or entry.shape not in (None, shape):
            return False
        return self._is_named(_words(entry.words)) and (entry.kind != "model" or self._on_cpu())

    def _on_cpu(self) -> bool:
        """On a GPU, a small model's pass is bound by latency and saves too little."""
        return self._device == "cpu" or bool(_core.cuda_unavailable_reason())

    def _from_table(self, entry: Entry) -> Path | None:
        name = f"hf.co/{entry.drafter}"
        if found := cached_draft(name, self._path):
            return found
        if self._repository is None:
            self.notes.append(f"a drafter for this model can be downloaded: --draft {name}")
            return None
        return self._remembered(entry.drafter, (), lambda: resolve_draft(name, self._path))

    def _remembered(
        self, what: str, key: tuple[str, ...], download: Callable[[], Path | None]
    ) -> Path | None:
        """Calls `download`, unless its file is still there or it lately found none."""
        memo = cache.cache_root() / "drafters" / f"{cache.digest(what, *key)}.json"
        with suppress(OSError, ValueError, TypeError):
            file, problem = json.loads(memo.read_bytes())
            if file and key and cache.is_whole(Path(file)):
                return Path(file)
            if not file and time.time() - memo.stat().st_mtime < _RETRY_SECONDS:
                self.notes += [problem] if problem else []
                return None
        found = problem = None
        try:
            found = download()
        except (Error, OSError, ValueError) as error:
            self.notes.append(problem := f"passed over {what}: {error}")
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps([found and str(found), problem]))
        return found


def choose_draft(
    draft: str | os.PathLike[str] | bool | None,
    target: Path,
    repository: str | None = None,
    device: str = "auto",
) -> Drafter | None:
    """What a `draft` argument means, downloading and converting if need be."""
    if draft is None or draft is False or draft == "none":
        return None
    if draft is True or draft == "auto":
        return next(DrafterSearch(target, repository, device).candidates(), "ngram")
    if draft == "mtp":
        return (
            "mtp" if _core.has_mtp_head(target) else DrafterSearch(target, repository).first("mtp")
        )
    return "ngram" if draft == "ngram" else resolve_draft(draft, target)


def _words(name: str) -> set[str]:
    """A model's name less its quantization. "Qwen3.5", "qwen-3.5" and "Qwen 3.5" are alike."""
    name = _QUANT.sub(" ", name.lower().removesuffix(".gguf"))
    words = re.findall(
        r"[a-z0-9]+(?:\.\d+[a-z]*)?", re.sub(r"(qwen|llama|gemma)(?=\d)", r"\1 ", name)
    )
    return {word for word in words if not _NOT_A_NAME.fullmatch(word)}


def _bits(name: str) -> int:
    match = _QUANT.search(name.lower())
    return int(match[match.lastindex or 0]) if match else 8
