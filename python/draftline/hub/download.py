"""Gets a repository's files through the Hugging Face cache: from the hub, or offline from disk."""

import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from draftline.convert import hf_tokenizer
from draftline.convert.files import (
    ADAPTER_FILES,
    INDEX_FILE,
    REFUSED_FILES,
    SINGLE_FILE,
    read_index,
)
from draftline.errors import HubError, UnsupportedError
from draftline.hub import cache
from draftline.hub.checkpoints import is_block_drafter


@dataclass(frozen=True)
class Snapshot:
    """One revision of a repository."""

    name: str
    files: Mapping[str, int | None]  # with their sizes, where known
    folder: Path  # where they are, or will be once downloaded
    revision: str | None = None  # None offline, when `files` lists only what is on disk

    @property
    def has_checkpoint(self) -> bool:
        return "config.json" in self.files and not {SINGLE_FILE, INDEX_FILE}.isdisjoint(self.files)

    def is_at(self, folder: Path, file: str) -> bool:
        path = folder / file
        return path.is_file() and self.files[file] in (None, path.stat().st_size)

    def download(self, files: Sequence[str]) -> Path:
        """Downloads those of `files` that are missing or cut short, and returns their folder."""
        if absent := [file for file in files if file not in self.files]:
            raise HubError(f"{self.name} lacks {absent[0]}")
        if needed := [file for file in files if not self.is_at(self.folder, file)]:
            more = f" and {len(needed) - 1} more" if needed[1:] else ""
            cache.announce(f"Downloading {needed[0]}{more} from {self.name}")
            with _hub_errors(self.name):
                huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=list(map(glob.escape, needed)),
                    force_download=any((self.folder / file).exists() for file in needed),
                )
        return self.folder

    def download_checkpoint(self) -> Path:
        """Downloads what conversion reads: the weights last, so that a refusal costs little."""
        if not self.has_checkpoint:
            raise HubError(f"{self.name} has no safetensors checkpoint; GGUF files run as they are")
        for file in sorted(REFUSED_FILES.keys() & self.files.keys()):
            raise UnsupportedError(f"{self.name}/{file}: {REFUSED_FILES[file]}")
        sharded, has_tokenizer = SINGLE_FILE not in self.files, "tokenizer.json" in self.files
        wanted = ["config.json", *hf_tokenizer.FILES, *ADAPTER_FILES, *[INDEX_FILE] * sharded]
        wanted += () if has_tokenizer else hf_tokenizer.UNREADABLE_FILES  # to be refused by name
        self.download([file for file in wanted if file in self.files])
        # Offline, a missing tokenizer means that another tool downloaded only the weights.
        if not (is_block_drafter(self.folder) or has_tokenizer or self.revision):
            raise HubError(f"{self.name} lacks tokenizer.json")
        shards = read_index(self.folder / INDEX_FILE).values() if sharded else [SINGLE_FILE]
        return self.download(sorted(set(shards)))


def fetch(name: str, pick: Callable[[Snapshot], Path], *folders: Path) -> Path:
    """Applies `pick` to the main branch, or offline to each copy in the hub cache and `folders`."""
    try:
        with _hub_errors(name):
            info = huggingface_hub.model_info(name, files_metadata=True, timeout=10)
    except HubError as error:
        problem = str(error)
        for snapshot in on_disk(name, *folders):
            try:
                found = pick(snapshot)
                cache.announce(f"Using {found} ({error})")
                return found
            except HubError as lack:
                problem = f"{error}; on this machine, {lack}"
        raise HubError(problem) from error
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    return pick(Snapshot(name, sizes, _stored(name) / "snapshots" / str(info.sha), info.sha))


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def on_disk(name: str, *folders: Path) -> Iterator[Snapshot]:
    """The copies of a repository in `folders`, and then those in the hub cache."""
    for folder in (*folders, *_main_snapshots(_stored(name))):
        files = [
            path.relative_to(folder).as_posix()
            for path in folder.rglob("[!.]*")
            if path.is_file() and not cache.CONVERSION_NAME.fullmatch(path.name)
        ]
        if files:
            yield Snapshot(name, dict.fromkeys(files), folder)


def _stored(name: str) -> Path:
    return hub_cache() / f"models--{name.replace('/', '--')}"


def _main_snapshots(stored: Path) -> list[Path]:
    """The main branch's snapshot, then the newest first of those that no branch or tag names."""
    refs = {ref: ref.read_text() for ref in stored.glob("refs/**/*") if ref.is_file()}
    main = refs.get(stored / "refs" / "main")
    found = [s for s in stored.glob("snapshots/*") if s.name == main or s.name not in refs.values()]
    return sorted(found, key=lambda snapshot: (snapshot.name != main, -snapshot.stat().st_mtime))


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise HubError(f"could not download {name}: HF_HUB_OFFLINE is set") from error
    except errors.GatedRepoError as error:
        raise HubError(f"{name} is gated: accept its terms, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise HubError(
            f"{name} is neither a local path nor a repository on the hub that you can read"
        ) from error
    except Exception as error:  # the HTTP client's and Xet's errors have no common base
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise HubError(f"could not download {name}: {reason}") from error
