"""`--cache-dir`: a copy of the prefix cache on disk, as one saved session for each prefix."""

import hashlib
import logging
import os
import re
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from draftline.batch import Batch
from draftline.errors import Error, FormatError
from draftline.text.terminal import escape

# Any other file in the folder is left alone. Requests that share no prefix have another kind of
# scope, so they are never written.
_NAME = re.compile(r"(?P<model>\w+)-(?P<scope>[0-9a-f]{64})-[0-9a-f]{32}\.session")


class PrefixStore:
    """A file's modification time is that of its last use. Servers may share a folder.

    The disk is only a cache, so a failure to read or write it is logged, and serving goes on.
    """

    def __init__(self, folder: Path, limit: int, fingerprint: str) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"the cache folder {folder} is not writable")
        self._folder, self._limit, self._fingerprint = folder, limit, fingerprint
        self._own: set[Path] = set()  # the files that this server has loaded or written

    def load(self, batch: Batch) -> None:
        self._own.clear()
        self._prune()
        for path, _ in reversed(self._files()):  # the newest last, so that they evict the others
            name = _NAME.fullmatch(path.name)
            if name and name["model"] == self._fingerprint:
                try:
                    if batch.load_prefix(path, name["scope"]):
                        self._own.add(path)
                except (Error, OSError) as error:
                    _warn("skipped a cached prefix", error)
                    if isinstance(error, FormatError):
                        path.unlink(missing_ok=True)

    def save(self, batch: Batch) -> Iterator[None]:
        """Yields after each file, where the caller may stop."""
        try:
            yield from self._save(batch)
        except (Error, OSError) as error:
            _warn("could not save the prefix cache", error)

    def _save(self, batch: Batch) -> Iterator[None]:
        prefixes = {self._path(each.scope, each.tokens): each for each in batch.prefixes()}
        for path in self._own - prefixes.keys():  # evicted, or continued by a later turn
            path.unlink(missing_ok=True)
        self._own &= prefixes.keys()
        room, too_long, now = self._limit, batch.context + 1, time.time()
        for rank, (path, prefix) in enumerate(prefixes.items()):  # the most recently used first
            if not _NAME.fullmatch(path.name) or len(prefix.tokens) >= too_long:
                continue
            if path not in self._own or not path.exists():
                batch.save_prefix(prefix, path)
                self._own.add(path)
            if (size := path.stat().st_size) > room:
                path.unlink()
                too_long = len(prefix.tokens)
            else:
                room -= size
                os.utime(path, (now - rank / 1000,) * 2)
                self._prune()
            yield

    def _path(self, scope: str, tokens: Sequence[int]) -> Path:
        digest = hashlib.sha256(array("i", tokens)).hexdigest()[:32]
        return self._folder / f"{self._fingerprint}-{scope}-{digest}.session"

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        """Those of every model, the newest first."""
        files = []
        for path in self._folder.iterdir():
            if _NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another server has just removed it
                    files.append((path, path.stat()))
        return sorted(files, key=lambda file: -file[1].st_mtime)

    def _prune(self) -> None:
        total = 0
        for path, status in self._files():
            if (total := total + status.st_size) > self._limit:
                path.unlink(missing_ok=True)


def _warn(what: str, error: Exception) -> None:
    logging.getLogger("draftline.server").warning("%s: %s", what, escape(str(error)))
