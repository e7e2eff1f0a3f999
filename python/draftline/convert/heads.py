"""The GGUF keys and tensors that each kind of draft head adds to a block drafter's backbone.

Names are llama.cpp's wherever it computes the same thing. A head with `extends_format` has others.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from draftline.convert.layout import Layout, Shapes

MarkovKind = Literal["vanilla", "gated", "rnn"]
MARKOV_KINDS: tuple[MarkovKind, ...] = ("vanilla", "gated", "rnn")


@dataclass(frozen=True, kw_only=True)
class DFlash2:
    """Convolutions along the block, and a selector among each position's top-k candidates."""

    extends_format: ClassVar[bool] = False

    kernel_size: Annotated[int, "conv_kernel_size"] = 2
    group_size: Annotated[int, "conv_group_size"] = 16
    rank: Annotated[int, "selector_rank"] = 256
    top_k: Annotated[int, "selector_top_k"] = 16

    def shapes(self, backbone: Layout, draft_vocab_size: int) -> Shapes:
        shapes: Shapes = {}
        hidden_size = backbone.hidden_size
        kernels = 2 * self.kernel_size * (hidden_size // self.group_size)  # [side][offset][group]
        for layer in range(backbone.layers):
            for sublayer in ("attn", "ffn"):
                shapes[f"blk.{layer}.{sublayer}_conv_base"] = (2, self.kernel_size, hidden_size)
                shapes[f"blk.{layer}.{sublayer}_conv_proj.weight"] = (kernels, hidden_size)
        return shapes | {
            "selector_hidden.weight": (self.rank, hidden_size),
            "selector_predecessor.weight": (backbone.vocab_size, self.rank),
            "selector_successor.weight": (backbone.vocab_size, self.rank),
        }


@dataclass(frozen=True, kw_only=True)
class DSpark:
    """A Markov head, which biases a draft's logits by the previous token, and a confidence head."""

    rank: int = 256
    markov: MarkovKind = "vanilla"
    confidence: Annotated[bool, "has_confidence_head"] = True
    confidence_with_markov: bool = True
    confidence_bias: bool = True

    @property
    def extends_format(self) -> bool:
        """llama.cpp has no gated head, and gives an RNN's confidence head other inputs."""
        return self.markov != "vanilla" or (self.confidence and not self.confidence_with_markov)

    def shapes(self, backbone: Layout, draft_vocab_size: int) -> Shapes:
        rank, hidden = self.rank, backbone.hidden_size
        shapes: Shapes = {
            "markov_w1.weight": (backbone.vocab_size, rank),
            "markov_w2.weight": (draft_vocab_size, rank),
        }
        if self.markov == "gated":  # columns: hidden state, embedding
            shapes |= {"markov_gate.weight": (rank, hidden + rank), "markov_gate.bias": (rank,)}
        if self.markov == "rnn":  # columns: recurrent state, embedding, hidden state
            shapes["markov_joint.weight"] = (3 * rank, 2 * rank + hidden)
            shapes["markov_joint.bias"] = (3 * rank,)
        if self.confidence:  # columns: hidden state, embedding
            shapes["conf_proj.weight"] = (1, hidden + rank * self.confidence_with_markov)
        if self.confidence and self.confidence_bias:
            shapes["conf_proj.bias"] = (1,)
        return shapes


@dataclass(frozen=True, kw_only=True)
class Domino:
    """A correction to each draft's logits from a GRU over the anchor and the earlier drafts."""

    extends_format: ClassVar[bool] = True

    gru_size: int = 1024
    rank: int = 256
    plain_prefix: Annotated[int, "domino.plain_prefix"] = 1  # leading drafts that go uncorrected

    def shapes(self, backbone: Layout, draft_vocab_size: int) -> Shapes:
        gates, hidden_size = 3 * self.gru_size, backbone.hidden_size  # reset, update, new
        return {
            "domino_gru_input.weight": (gates, hidden_size),
            "domino_gru_state.weight": (gates, self.gru_size),
            "domino_down.weight": (self.rank, hidden_size + self.gru_size),  # hidden state first
            "domino_up.weight": (backbone.vocab_size, self.rank),
        }


DraftHead = DFlash2 | DSpark | Domino
