"""Converts a safetensors checkpoint, of a target or of a drafter, to a GGUF file."""

from functools import partial
from itertools import chain
from math import prod
from pathlib import Path

from draftline.convert import hf_dflash, hf_model, recipes
from draftline.convert.config import Config
from draftline.convert.drafter import D2T, DrafterLayout
from draftline.convert.encoding import encode_source
from draftline.convert.files import ADAPTER_CONFIG, adapter_files, input_files
from draftline.convert.hf_generation import read_generation
from draftline.convert.hf_tokenizer import read_tokenizer
from draftline.convert.lora import apply_adapter
from draftline.convert.output import any_private, check_output
from draftline.convert.quant_names import parse_quant
from draftline.convert.writer import Tensor, tokenizer_metadata, write_gguf
from draftline.errors import UnsupportedError


def convert(
    folder: Path,
    output: Path,
    *,
    quant: str | None = None,
    target: Path | None = None,
    lora: Path | None = None,
    title: str | None = None,
    force: bool = False,
) -> None:
    """Writes the checkpoint in `folder` to `output`, at its stored precision unless `quant` is set.

    A drafter needs `target`, the GGUF file of the model that it drafts for. `title` becomes
    `general.name`, by default the folder's name. `force` replaces a file that is no conversion.
    An adapter, in `lora` or in the folder itself, is merged before the weights are quantized.
    """
    folder, output = Path(folder), Path(output)
    if quant is not None:
        quant = parse_quant(quant)
    inputs = [input_files(folder), *([adapter_files(lora)] if lora else [])]
    read = [*chain(*inputs), *([Path(target)] if target else [])]
    check_output(output, "convert", read, force=force)
    if has_adapter := (folder / ADAPTER_CONFIG).exists():
        if lora and lora.resolve() != folder.resolve():
            raise UnsupportedError(f"{folder} has an adapter already, and only one can be merged")
        lora = folder.resolve()
    config = Config.read(folder / "config.json")
    layout = hf_model.read_layout(config)

    if not isinstance(layout, DrafterLayout):
        if target is not None:
            raise ValueError(f"{folder} holds a {layout.architecture} model, not a drafter")
        layout, sources = hf_model.read_target(config, layout)
        metadata = read_tokenizer(folder, layout.vocab_size)
        metadata |= read_generation(folder, layout.vocab_size)
    elif lora:
        raise ValueError(f"{folder} holds a drafter, and an adapter needs a target")
    elif target is None:
        raise ValueError(f"{folder} holds a drafter, which can only be converted for a target")
    else:
        layout, sources = hf_model.read_drafter(folder, hf_dflash.fit(config, layout, target))
        metadata = tokenizer_metadata(target)

    recipe = quant or max(sources.values(), key=lambda source: prod(source.shape)).parts[0].type
    metadata |= layout.metadata()  # a drafter's mask token replaces any that its target has
    metadata |= recipes.quant_metadata(recipe) | {"general.name": title or folder.resolve().name}
    if lora:
        keys, sources = apply_adapter(lora, metadata, sources)
        metadata = metadata if has_adapter else keys  # the folder has one name and one tokenizer

    types = recipes.tensor_types(recipe, {name: source.shape for name, source in sources.items()})
    tensors = []
    for name, source in sources.items():
        keep = name == D2T or (quant is None and recipes.is_matrix(name, source.shape))
        keep |= source.parts[0].type == "MXFP4"  # any other type would be larger or less exact
        type = source.parts[0].type if keep else types[name]
        if keep and source.lora and type == "BF16":
            type = "F16"  # BF16 has too few digits for a small update
        tensors.append(Tensor(name, source.shape, type, partial(encode_source, name, source, type)))

    write_gguf(output, metadata, tensors, progress=True, private=any_private(inputs, output))
