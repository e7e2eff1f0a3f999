"""The keys and tensors that each kind of block drafter adds to the DFlash backbone.

Names are llama.cpp's wherever it computes the same thing. A file with any other name carries
`draftline.format_version`.
"""

from dataclasses import dataclass
from typing import Any, Literal

Shapes = dict[str, tuple[int, ...]]
MarkovKind = Literal["vanilla", "gated", "rnn"]
MARKOV_KINDS: tuple[MarkovKind, ...] = ("vanilla", "gated", "rnn")


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What a head's shapes depend on, beside its own settings."""

    layers: int
    width: int
    vocabulary: int
    draft_vocabulary: int  # how many tokens can be drafted


@dataclass(frozen=True, kw_only=True)
class DFlash2:
    """Convolutions along the block, and a walk through each position's best candidates."""

    kernel_size: int = 2
    group_size: int = 16
    rank: int = 256
    top_k: int = 16

    @property
    def extends_format(self) -> bool:
        return False

    def keys(self) -> dict[str, Any]:
        return {
            "conv_kernel_size": self.kernel_size,
            "conv_group_size": self.group_size,
            "selector_rank": self.rank,
            "selector_top_k": self.top_k,
        }

    def shapes(self, sizes: Sizes) -> Shapes:
        shapes: Shapes = {}
        weights = 2 * self.kernel_size * (sizes.width // self.group_size)  # [side][tap][group]
        for layer in range(sizes.layers):
            for sublayer in ("attn", "ffn"):
                shapes[f"blk.{layer}.{sublayer}_conv_base"] = (2, self.kernel_size, sizes.width)
                shapes[f"blk.{layer}.{sublayer}_conv_proj.weight"] = (weights, sizes.width)
        return shapes | {
            "selector_hidden.weight": (self.rank, sizes.width),
            "selector_predecessor.weight": (sizes.vocabulary, self.rank),
            "selector_successor.weight": (sizes.vocabulary, self.rank),
        }


@dataclass(frozen=True, kw_only=True)
class DSpark:
    """A bias on each draft's logits from the token before it, and a guess at its acceptance."""

    rank: int = 256
    markov: MarkovKind = "vanilla"
    confidence: bool = True
    confidence_with_markov: bool = True

    @property
    def extends_format(self) -> bool:
        """llama.cpp has no gated head, and feeds the confidence head of an RNN something else."""
        return self.markov != "vanilla" or (self.confidence and not self.confidence_with_markov)

    def keys(self) -> dict[str, Any]:
        return {"has_confidence_head": self.confidence}

    def shapes(self, sizes: Sizes) -> Shapes:
        rank, width = self.rank, sizes.width
        shapes: Shapes = {
            "markov_w1.weight": (sizes.vocabulary, rank),
            "markov_w2.weight": (sizes.draft_vocabulary, rank),
        }
        if self.markov == "gated":  # columns: hidden state, embedding
            shapes |= {"markov_gate.weight": (rank, width + rank), "markov_gate.bias": (rank,)}
        if self.markov == "rnn":  # columns: recurrent state, embedding, hidden state
            shapes["markov_joint.weight"] = (3 * rank, 2 * rank + width)
            shapes["markov_joint.bias"] = (3 * rank,)
        if self.confidence:  # columns: hidden state, embedding
            columns = width + rank * self.confidence_with_markov
            shapes |= {"conf_proj.weight": (1, columns), "conf_proj.bias": (1,)}
        return shapes


@dataclass(frozen=True, kw_only=True)
class Domino:
    """A correction to each draft's logits from a GRU over the anchor and the drafts before it."""

    gru_width: int = 1024
    rank: int = 256
    plain_prefix: int = 1  # how many leading drafts go uncorrected

    @property
    def extends_format(self) -> bool:
        return True

    def keys(self) -> dict[str, Any]:
        return {"domino.plain_prefix": self.plain_prefix}

    def shapes(self, sizes: Sizes) -> Shapes:
        return {
            "domino_gru_input.weight": (3 * self.gru_width, sizes.width),  # reset, update, new
            "domino_gru_state.weight": (3 * self.gru_width, self.gru_width),
            "domino_down.weight": (self.rank, sizes.width + self.gru_width),  # hidden state first
            "domino_up.weight": (sizes.vocabulary, self.rank),
        }


DraftHead = DFlash2 | DSpark | Domino
