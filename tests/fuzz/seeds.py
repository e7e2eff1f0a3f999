"""Writes the fuzzer's first inputs: the header of every tiny shape, narrowed so that it runs fast.

python tests/fuzz/seeds.py FOLDER
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from draftline.convert.drafter import backbone_of
from draftline.convert.recipes import tensor_types
from draftline.convert.writer import Tensor, write_gguf
from draftline.synth.shapes import DRAFTERS, SHAPES

WIDTH = 32
VOCABULARY = 83
LONG_PROMPT = 134  # past a window, a page, and the widest compressed block
TARGET_OF = {"tiny-gemma4-": "tiny-gemma4-moe", "tiny-deepseek4-": "tiny-deepseek4"}


def narrowed(shape):
    sizes = {"hidden_size": WIDTH, "ffn_size": WIDTH, "vocab_size": VOCABULARY}
    layout = replace(backbone_of(SHAPES[shape]), **sizes)
    if layout.experts:
        layout = replace(layout, experts=replace(layout.experts, ffn_size=WIDTH))
    if shape not in DRAFTERS:
        return layout
    return replace(SHAPES[shape], backbone=layout, mask_token=VOCABULARY - 1, block_size=4)


def header(layout, keys=None):
    types, tensors = tensor_types("Q8_0", layout.shapes()), []
    for name, size in layout.shapes().items():
        blank = Tensor(name, size, types[name], list)
        tensors.append(replace(blank, chunks=lambda n=blank.nbytes: [np.zeros(n, np.uint8)]))
    constants = backbone_of(layout).constants()
    tensors += [Tensor.from_array(name, values) for name, values in constants.items()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "seed.gguf")
        write_gguf(path, keys or layout.metadata(), tensors)
        return path.read_bytes()[: -sum(each.nbytes + -each.nbytes % 32 for each in tensors)]


def seeds():
    tiny = {shape: narrowed(shape) for shape in SHAPES if shape.startswith("tiny-")}
    for shape, layout in tiny.items():
        if shape in DRAFTERS:
            target = next((t for s, t in TARGET_OF.items() if shape.startswith(s)), "tiny-qwen2")
            yield shape, header(tiny[target]) + header(layout)
            yield f"{shape}-alone", header(layout)
            continue
        for name, prompt, noise in (("short", 3, 0), ("noisy", 4, 1), ("long", LONG_PROMPT, 0)):
            keys = layout.metadata() | {"fuzz.prompt": prompt, "fuzz.noise": noise}
            yield f"{shape}-{name}", header(layout, keys)

    # The drafters of two other runtimes.
    layout = tiny["tiny-dflash"]
    keys = {k.replace("dflash.", "dflash-draft."): v for k, v in layout.metadata().items()}
    keys["general.architecture"] = "dflash-draft"
    yield "lucebox", header(tiny["tiny-qwen2"]) + header(layout, keys)
    layout = tiny["tiny-deepseek4-dspark"]
    keys = {"block_size": 4, "noise_token_id": 1, "target_layer_ids": [1, 2, 3], "stage_count": 2}
    keys = {f"dspark.{key}": value for key, value in keys.items()}
    support = header(layout, {"general.architecture": "deepseek4-dspark"} | keys)
    yield "ds4", header(tiny["tiny-deepseek4"]) + support
    yield "ds4-alone", support


if __name__ == "__main__":
    output = Path(sys.argv[1])
    output.mkdir(parents=True, exist_ok=True)
    for name, data in seeds():
        (output / name).write_bytes(data)
