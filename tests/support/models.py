"""Models with known answers, edited model files, and drafters that follow a script."""

from hashlib import sha256
from itertools import cycle

import numpy as np

from draftline import _core
from draftline.convert.layout import Layout
from draftline.convert.writer import Tensor, write_gguf
from draftline.synth import tiny_vocabulary
from support import gguf_files

TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
EOS = tiny_vocabulary.metadata()["tokenizer.ggml.eos_token_id"]
PAST_A_RING = 700  # a window, a prefill pass and the pages that they touch


def random_ids(count, vocabulary=tiny_vocabulary.SIZE, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def byte_ids(text):
    """`text` in the tiny vocabulary, one token to a byte."""
    tokens = tiny_vocabulary.metadata()["tokenizer.ggml.tokens"]
    return [tokens.index(tiny_vocabulary.BYTE_ALPHABET[byte]) for byte in text.encode()]


def error(actual, expected):
    """The RMS difference in the worst row, as a share of the spread of `expected`."""
    assert actual.shape == expected.shape
    return float(np.sqrt(np.square(actual - expected).mean(axis=1)).max() / expected.std())


def state(session):
    return sha256(session.native.target_state()).hexdigest()


def same_bits(a, b):
    return np.isfinite(a).all() and np.array_equal(a.view(np.uint32), b.view(np.uint32))


def eval_in_chunks(session, ids, sizes):
    chunks, done, size = [], 0, cycle(sizes)
    while done < len(ids):
        chunks.append(session.eval(ids[done : done + next(size)]))
        done += len(chunks[-1])
    return np.concatenate(chunks)


def scripted(text, count=7, wrong_at=(None,)):
    """Drafts `count` tokens of `text`, each time wrong at the next place in `wrong_at`."""
    places = cycle(wrong_at)

    def draft(tokens):
        assert tokens == text[: len(tokens)]
        wrong = next(places)
        right = text[len(tokens) : len(tokens) + count]
        return [abs(id - 1) if place == wrong else id for place, id in enumerate(right)]

    return draft


def stored_tensors(path):
    """A file's tensors by name, as they are encoded."""
    file = _core.GgufFile(path)

    def copy(info):
        data = np.frombuffer(file.tensor_bytes(info.name), np.uint8)
        return Tensor(info.name, info.shape[::-1], info.type, lambda: [data])

    return {info.name: copy(info) for info in file.tensors()}


def rewrite(source, path, keys=None, tensors=None):
    """Copies a GGUF file with some keys and tensors set. None removes one."""
    metadata = gguf_files.metadata(source) | (keys or {})
    contents = stored_tensors(source) | {
        name: Tensor.from_array(name, values) if isinstance(values, np.ndarray) else values
        for name, values in (tensors or {}).items()
    }
    write_gguf(
        path,
        {key: value for key, value in metadata.items() if value is not None},
        [tensor for tensor in contents.values() if tensor is not None],
    )
    return path


def strip_tokenizer(source, path, keys=None):
    dropped = {key: None for key in gguf_files.metadata(source) if key.startswith("tokenizer.")}
    return rewrite(source, path, dropped | (keys or {}))


def write_bigram(path, logits, keys=None):
    """A llama whose logits after token t are `logits[t]`, whatever came before.

    Its one layer is all zeros, so the head sees the embedding, which is one-hot.
    """
    vocabulary = len(logits)
    width = -(-vocabulary // 64) * 64
    sizes = {"layers": 1, "heads": 1, "kv_heads": 1, "head_size": 32, "ffn_size": 64}
    layout = Layout(
        architecture="llama",
        hidden_size=width,
        vocab_size=vocabulary,
        context=1024,
        rope_base=1e4,
        norm_epsilon=1e-9,
        **sizes,
    )
    weights = {name: np.zeros(shape) for name, shape in layout.shapes().items()}
    weights["token_embd.weight"] = np.eye(vocabulary, width)
    weights["output_norm.weight"][:] = width**-0.5
    weights["output.weight"][:, :vocabulary] = np.transpose(logits)
    tensors = [Tensor.from_array(name, values) for name, values in weights.items()]
    write_gguf(path, layout.metadata() | (keys or {}), tensors)
    return path


def write_reciter(path, ids, keys=None):
    """A model with the tiny tokenizer that follows each of `ids`, all distinct, with the next.

    Any other token is followed by the first.
    """
    assert len(set(ids)) == len(ids)
    following = np.full(tiny_vocabulary.SIZE, ids[0])
    following[ids[:-1]] = ids[1:]
    logits = 30 * np.eye(tiny_vocabulary.SIZE)[following]
    return write_bigram(path, logits, tiny_vocabulary.metadata() | (keys or {}))
