"""Models on the Hugging Face hub: choosing their files, and downloading them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors

from draftline.convert import hf_model, hf_tokenizer
from draftline.convert.config import Config
from draftline.convert.files import INDEX_FILE, REFUSED_FILES, SINGLE_FILE, read_index
from draftline.errors import HubError
from draftline.hub.cache import announce

# What a name without a quantization means in a repository that offers several.
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
_SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


@dataclass(frozen=True)
class Repository:
    """One revision of a repository, so that files fetched at different times belong together."""

    name: str
    revision: str | None
    files: tuple[str, ...]

    @classmethod
    def look_up(cls, name: str) -> "Repository":
        with _translated_errors(name):
            info = huggingface_hub.model_info(name)
        return cls(name, info.sha, tuple(file.rfilename for file in info.siblings or ()))

    @property
    def has_checkpoint(self) -> bool:
        return "config.json" in self.files and not {SINGLE_FILE, INDEX_FILE}.isdisjoint(self.files)

    def choose_gguf(self, quant: str | None) -> list[str]:
        """The parts of the GGUF model for `quant`, in order; none if a checkpoint is to be used."""
        models = self._gguf_models()
        if quant is None and self.has_checkpoint:
            return []
        if quant is None and len(models) == 1:
            return self._parts(*models.values())
        for wanted in _PREFERRED_QUANTS if quant is None else (quant,):
            if matches := _matching(list(models), wanted):
                if len(matches) > 1:
                    raise HubError(
                        f"{self.name}:{wanted} could be any of {', '.join(matches)}; "
                        "give more of the file's name after the colon"
                    )
                return self._parts(models[matches[0]])
        if self.has_checkpoint:
            return []
        if not models:
            raise HubError(f"{self.name} has neither GGUF files nor a safetensors checkpoint")
        problem = f"has no {quant} file" if quant else "has several files"
        raise HubError(f"{self.name} {problem}; name one after a colon: {', '.join(models)}")

    def download(self, file: str, folder: Path | None = None) -> Path:
        """Downloads into `folder`, or else into the hub's own cache, which other tools share."""
        with _translated_errors(self.name):
            return Path(
                huggingface_hub.hf_hub_download(
                    self.name, file, revision=self.revision, local_dir=folder
                )
            )

    def download_checkpoint(self) -> Path:
        """Downloads what conversion reads, and returns the folder that holds it."""
        announce(f"Downloading {self.name}")
        config = self.download("config.json")
        hf_model.read_layout(Config.read(config))  # a refusal should not cost gigabytes
        # Files that conversion cannot use still come along, or it could not refuse them.
        refused = () if "tokenizer.json" in self.files else hf_tokenizer.UNREADABLE_FILES
        for file in (*hf_tokenizer.FILES, *refused, *REFUSED_FILES):
            if file in self.files:
                self.download(file)
        if SINGLE_FILE in self.files:
            self.download(SINGLE_FILE)
        else:
            for shard in sorted(set(read_index(self.download(INDEX_FILE)).values())):
                self.download(shard)
        return config.parent

    def _gguf_models(self) -> dict[str, str]:
        """The first file of each language model, by its path less the part number and suffix."""
        models: dict[str, str] = {}
        for file in sorted(self.files):
            if file.endswith(".gguf") and not re.search("mmproj|imatrix", file, re.IGNORECASE):
                models.setdefault(_SPLIT_SUFFIX.sub("", file).removesuffix(".gguf"), file)
        return models

    def _parts(self, file: str) -> list[str]:
        split = _SPLIT_SUFFIX.search(file)
        if split is None:
            return [file]
        numbers = range(1, max(int(split[2]), 1) + 1)
        parts = [_SPLIT_SUFFIX.sub(f"-{number:05}-of-{split[2]}", file) for number in numbers]
        if missing := [part for part in parts if part not in self.files]:
            raise HubError(f"{self.name} lacks {missing[0]}, a part of a split model")
        return parts


def _matching(models: list[str], quant: str) -> list[str]:
    """The models named `quant`, or else those with it as whole words in their name.

    An underscore continues a word, so Q4_K does not match Q4_K_M, nor does F16 match BF16.
    """
    quant = quant.lower().removesuffix(".gguf")
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)")
    exact = [model for model in models if PurePosixPath(model).name.lower() == quant]
    return exact or [model for model in models if word.search(model.lower())]


@contextmanager
def _translated_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise HubError(
            f"{name} is gated: accept its terms on the hub, then log in with `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise HubError(
            f"{name} is neither a local path nor a repository on the hub that you can read"
        ) from error
    except Exception as error:  # the client's network errors have no common base across versions
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise HubError(f"could not download {name}: {reason}") from error
