"""Gemma 4's MTP head, its "assistant": narrow layers that attend to the target's KV cache."""

from dataclasses import dataclass
from typing import Annotated, Any

from draftline.convert.config import Config
from draftline.convert.families import common, gemma4
from draftline.convert.layout import Shapes


@dataclass(frozen=True, kw_only=True)
class Gemma4Assistant(gemma4.Gemma4):
    """Its own token table is only its LM head: it reads the target's embedding."""

    target_hidden_size: Annotated[int, "embedding_length_out"]

    @classmethod
    def of(cls, stack: gemma4.Gemma4, target_hidden_size: int) -> "Gemma4Assistant":
        own: dict[str, Any] = {"architecture": "gemma4-assistant", "settings": {}}
        return cls(**vars(stack) | own, target_hidden_size=target_hidden_size)

    def keys(self) -> dict[str, Any]:
        counts = ("nextn_predict_layers", "attention.shared_kv_layers")
        return super().keys() | dict.fromkeys(counts, self.layers)

    def shapes(self) -> Shapes:
        return super().shapes() | {
            "nextn.pre_projection.weight": (self.hidden_size, 2 * self.target_hidden_size),
            "nextn.post_projection.weight": (self.target_hidden_size, self.hidden_size),
        }

    def shares_kv(self, layer: int) -> bool:
        return True


def _read(config: Config) -> Gemma4Assistant:
    plain = {
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 0,
    }
    config.require_neutral(plain)
    # A target must keep some KV cache of its own, which is what its reader checks.
    as_target = Config(config.values | plain | {"num_kv_shared_layers": 0}, config.source)
    family = "gemma4_unified" if "unified" in config.get("model_type", str) else "gemma4"
    stack = gemma4.FAMILIES[family].read(as_target)
    assert isinstance(stack, gemma4.Gemma4)
    return Gemma4Assistant.of(stack, config.count("backbone_hidden_size"))


FAMILIES = {"gemma4_assistant": common.Family(_read)}
