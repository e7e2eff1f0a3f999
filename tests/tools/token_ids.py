"""Compares token ids with those that llama.cpp records for its vocabulary files.

    python tests/tools/token_ids.py llama.cpp/models

Each ggml-vocab-NAME.gguf there has texts in .inp and their ids in .out. Exits with 1 if any differ.
"""

import argparse
from pathlib import Path

import draftline

SEPARATOR = "\n__ggml_vocab_test__\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    compared = wrong = 0
    for inputs in sorted(parser.parse_args().folder.glob("*.gguf.inp")):
        try:
            tokenizer = draftline.Tokenizer(inputs.with_suffix(""))
        except draftline.UnsupportedError as error:
            print(error)
            continue
        texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        lines = inputs.with_suffix(".out").read_text().splitlines()
        differing = [
            text
            for text, line in zip(texts, lines, strict=True)
            if tokenizer.encode(text) != list(map(int, line.split()))
        ]
        print(f"{inputs.stem}: {len(differing)} of {len(texts)} differ", *map(ascii, differing))
        compared, wrong = compared + len(texts), wrong + len(differing)
    return int(wrong > 0 or compared == 0)


if __name__ == "__main__":
    raise SystemExit(main())
