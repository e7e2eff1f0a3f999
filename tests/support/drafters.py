"""A model with a tokenizer of its own, to draft for the tiny targets."""

from dataclasses import replace

import numpy as np

from draftline.synth import tiny_vocabulary
from draftline.text.vocabulary import TokenType
from support import models

_KEYS = tiny_vocabulary.metadata()
_TOKENS, _TYPES = _KEYS["tokenizer.ggml.tokens"], np.array(_KEYS["tokenizer.ggml.token_type"])
_RENAMED = range(tiny_vocabulary.SIZE - 52, tiny_vocabulary.SIZE - 2)  # which no merge builds on

# By the tiny tokenizer's ids.
FOREIGN_IDS = np.random.default_rng(0).permutation(tiny_vocabulary.SIZE)
SHARED = (_TYPES != TokenType.UNUSED) & ~np.isin(np.arange(tiny_vocabulary.SIZE), _RENAMED)


def write_foreign(source, path):
    """Copies a tiny target with its tokens shuffled, and fifty of them spelt differently."""
    order = np.argsort(FOREIGN_IDS)
    gone = {_TOKENS[id] for id in _RENAMED}
    keys = {
        "tokens": [f"Z{id}" if id in _RENAMED else _TOKENS[id] for id in order.tolist()],
        "token_type": _TYPES[order].tolist(),
        "merges": [m for m in _KEYS["tokenizer.ggml.merges"] if m.replace(" ", "") not in gone],
    }
    for key in ("bos_token_id", "eos_token_id"):
        keys[key] = int(FOREIGN_IDS[_KEYS[f"tokenizer.ggml.{key}"]])

    def shuffled(tensor):
        rows = np.concatenate(list(tensor.chunks())).reshape(len(order), -1)[order]
        return replace(tensor, chunks=lambda: [rows])

    stored = models.stored_tensors(source)
    tensors = {name: shuffled(stored[name]) for name in ("token_embd.weight", "output.weight")}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return models.rewrite(source, path, keys, tensors)
