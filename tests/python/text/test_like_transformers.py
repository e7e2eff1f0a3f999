"""A converted tokenizer against transformers, on generated settings and texts."""

import json
import random

import pytest
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from draftline.convert.hf_tokenizer import read_tokenizer
from draftline.errors import UnsupportedError
from draftline.text.pre_tokenizers import PRE_TOKENIZERS
from support.vocabularies import BYTE_TOKENS, write_vocabulary

transformers = pytest.importorskip("transformers")

SIZE = 340
NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
ADDED = ["<|yes|>", "<|end|>", "[X]", "<|end|>b", "cab", "c c", "\n\n", "中文"]
WORDS = [*"abc  \n\t1_.<▁中", "  ", "ab", " ab", "'s", "é", "e\u0301", "\u0338", "\u3000", "🐢"]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}<|end|>\n{% endfor %}",
    "\n{% for m in messages %}\n  {{ m.content | trim + eos_token }} a{% endfor %}\n\n\n",
    "{{ pad_token }}{{ messages | tojson }}{{ unk_token }}{{ sep_token }}{{ messages }}",
]


def merged(rng, alphabet, letters):
    """A vocabulary with random merges over `letters`."""
    tokens, parts, merges = list(dict.fromkeys([*alphabet, *letters])), list(letters), []
    for _ in range(30):
        pair = rng.choice(parts), rng.choice(parts)
        if len(token := "".join(pair)) < 5 and pair not in merges:
            merges.append(pair)
            parts.append(token)
    tokens = dict.fromkeys([*tokens, *parts, "bab"])  # no merge need lead to the last
    return {token: id for id, token in enumerate(tokens)}, merges


def byte_level(rng):
    vocabulary = merged(rng, sorted(pre_tokenizers.ByteLevel.alphabet()), "abc1ĠĊ")
    backend = Backend(models.BPE(*vocabulary, ignore_merges=rng.random() < 0.5))
    patterns = rng.choice(sorted({row.patterns for row in PRE_TOKENIZERS.values()}))
    behavior = ("removed", True) if len(patterns) == 1 and rng.random() < 0.5 else ("isolated",)
    steps = [pre_tokenizers.Split(Regex(pattern), *behavior) for pattern in patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.normalizer = normalizers.Sequence([normalizers.NFC()] * rng.randrange(2))
    return backend, {}


def byte_fallback(rng):
    vocabulary = merged(rng, ["<unk>", "<s>", "</s>", *BYTE_TOKENS], "abc1▁\n")
    backend = Backend(models.BPE(*vocabulary, byte_fallback=True))
    steps = [normalizers.NFC()] * rng.randrange(2)
    if scheme := rng.choice(["always", "first", "never", None, None]):
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, rng.random() < 0.5)
    else:
        steps += [normalizers.Prepend("▁")] * rng.randrange(2) + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * rng.randrange(2))
    if rng.random() < 0.7:
        return backend, {}
    settings = {"legacy": rng.random() < 0.5, "add_prefix_space": rng.choice([None, True, False])}
    return backend, settings | {"tokenizer_class": "LlamaTokenizer"}


def flags(rng, *more):
    return {name: rng.random() < 0.25 for name in ("lstrip", "rstrip", "single_word", *more)}


def save(folder, rng, make):
    backend, settings = make(rng)
    for text in [*NAMED.values(), *rng.sample(ADDED, 5)]:
        special = text in NAMED.values() or (text[0] in "<[" and rng.random() < 0.5)
        backend.add_tokens([AddedToken(text, special=special, **flags(rng, "normalized"))])
    if single := rng.choice([None, "<s> $A", "<s> $A </s>"]):
        ids = [(text, backend.token_to_id(text)) for text in ("<s>", "</s>")]
        backend.post_processor = processors.TemplateProcessing(single=single, special_tokens=ids)
    settings["additional_special_tokens"] = ["bab"] * rng.randrange(2)  # not yet an added token
    backend.save(str(folder / "tokenizer.json"))
    if rng.random() < 0.5:
        settings["added_tokens_decoder"] = {
            id: token.__getstate__() | (flags(rng) if rng.random() < 0.3 else {})
            for id, token in backend.get_added_tokens_decoder().items()
        }
    settings |= NAMED | {
        "chat_template": rng.choice(TEMPLATES),
        "add_bos_token": rng.random() < 0.5,
    }
    settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text("{}")


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
@pytest.mark.parametrize("seed", range(40))
def test_ids_text_and_chats_are_those_of_transformers(tmp_path, make, seed):
    save(tmp_path, rng := random.Random(seed), make)
    ours = write_vocabulary(tmp_path / "v.gguf", read_tokenizer(tmp_path, SIZE))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    special = {id for id, token in theirs.added_tokens_decoder.items() if token.special}

    def check_chat(text, **options):
        messages = [{"role": "user", "content": text}]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(messages, **options) == expected, text

    for _ in range(25):
        text = "".join(rng.choices([*WORDS, *ADDED, *NAMED.values()], k=rng.randrange(10)))
        if "<|end|>bab" in text:
            continue  # one match hides another, and only transformers then merges text into markup
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text, special=True) == ids, text
        if ids[:1] != [theirs.bos_token_id]:  # a prompt never gets a second BOS
            assert ours.encode_prompt(text) == theirs.encode(text), text
        assert ours.decode(ids, special=True) == theirs.decode(ids), text
        # skip_special_tokens would miss the special tokens that a normalizer respells.
        assert ours.decode(ids) == theirs.decode([id for id in ids if id not in special]), text
        check_chat(text, literal_messages=False)
        if "bab" not in (text := "".join(rng.choices([*WORDS, *ADDED[4:]], k=8))):
            check_chat(text)  # it holds no markup


def test_a_message_is_composed_before_a_single_word_marker_looks_at_its_neighbour(tmp_path):
    backend, _ = byte_level(random.Random(0))
    backend.normalizer = normalizers.NFC()
    backend.add_tokens([AddedToken("<|end|>", special=True, single_word=True, normalized=True)])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    keys, template = read_tokenizer(tmp_path, SIZE), "{{ messages[0].content }}<|end|>"
    ours = write_vocabulary(tmp_path / "v.gguf", keys, template=template)
    expected = backend.encode("<\u0338<|end|>").ids
    assert expected[-1] == backend.token_to_id("<|end|>")
    assert ours.encode_chat([{"role": "user", "content": "<\u0338"}]) == expected


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False}


@pytest.mark.parametrize(
    ("make", "key", "value"),
    [
        (byte_level, "normalizer", {"type": "NFKC"}),
        (byte_level, "pre_tokenizer", BYTE_LEVEL | {"add_prefix_space": True}),
        (byte_level, "pre_tokenizer", {"type": "Sequence", "pretokenizers": [BYTE_LEVEL] * 2}),
        (byte_level, "decoder", {"type": "Fuse"}),
        (byte_level, "post_processor", {"type": "RobertaProcessing"}),
        (byte_fallback, "normalizer", {"type": "Lowercase"}),
        (byte_fallback, "pre_tokenizer", {"type": "Whitespace"}),
        (byte_fallback, "decoder", {"type": "Metaspace"}),
    ],
)
def test_a_step_that_cannot_be_followed_is_refused_by_name(tmp_path, make, key, value):
    save(tmp_path, random.Random(0), make)
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(UnsupportedError, match=rf"tokenizer\.json: {key} = "):
        read_tokenizer(tmp_path, SIZE)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_dangling_link_is_refused(tmp_path, name):
    save(tmp_path, random.Random(0), byte_level)
    (tmp_path / name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=f"{name} is a broken link"):
        read_tokenizer(tmp_path, SIZE)
