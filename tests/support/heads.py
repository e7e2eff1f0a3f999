"""Tiny DFlash2, DSpark and Domino drafters with random weights, and what they should draft.

The backbone and all of DFlash2 are the dflash package's. DSpark's and Domino's heads are written
here, under the parameter names of their published checkpoints.
"""

import dflash.model as dflash
import torch
from torch import nn

from support import checkpoints
from support.checkpoints import VOCABULARY, WIDTH

RANK = 32
GRU_WIDTH = 160  # with the width, one K block
# With two taps, the side axis and the tap axis could be swapped unnoticed.
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 6}


class DFlash2(dflash.DFlash2DraftModel):
    first_row = 1

    def scores(self, target, hidden, previous):
        selector = self.candidate_selector
        logits = self.compute_logits(hidden, target.lm_head)
        context = selector.predecessor_codebook(previous) * selector.hidden_projection(hidden)
        edges = context @ selector.successor_codebook.weight.T
        return Scores(logits, logits + edges, *_cut(logits, selector.top_k))


class DSpark(dflash.DFlashDraftModel):
    def __init__(self, config):
        super().__init__(config)
        settings = config.dflash_config
        self.first_row = 0 if settings.get("sample_from_anchor", True) else 1
        columns = settings.get("draft_vocab_size", VOCABULARY)
        self.ids = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))[:columns]
        self.lm_head = nn.Linear(WIDTH, columns, bias=False) if columns < VOCABULARY else None
        self.markov_head = self.confidence_head = None
        if settings["markov_rank"]:
            head = self.markov_head = nn.Module()
            head.markov_w1 = nn.Embedding(VOCABULARY, RANK)
            head.markov_w2 = nn.Linear(RANK, columns, bias=False)
            if settings["markov_head_type"] == "gated":
                head.gate_proj = nn.Linear(WIDTH + RANK, RANK)
            if settings["markov_head_type"] == "rnn":
                head.joint_proj = nn.Linear(2 * RANK + WIDTH, 3 * RANK)
        if settings["enable_confidence_head"]:
            inputs = WIDTH + RANK * settings["confidence_head_with_markov"]
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(inputs, 1)})

    def scores(self, target, hidden, previous):
        logits = self.compute_logits(hidden, self.lm_head or target.lm_head)
        confidence = []
        if self.markov_head:
            embedded = self.markov_head.markov_w1(previous)
            logits = logits + self.markov_head.markov_w2(self._mix(hidden, embedded))
        if self.confidence_head:
            project = self.confidence_head.proj
            features = torch.cat([hidden, embedded], 1)[:, : project.in_features]
            confidence = project(features).sigmoid()[:, 0].tolist()
        by_token = logits
        if self.lm_head:
            by_token = torch.full((len(logits), VOCABULARY), -torch.inf)
            by_token[:, self.ids] = logits
        return Scores(logits, by_token, confidence=confidence)

    def _mix(self, hidden, embedded):
        head = self.markov_head
        if hasattr(head, "gate_proj"):
            return embedded * head.gate_proj(torch.cat([hidden, embedded], 1)).sigmoid()
        if not hasattr(head, "joint_proj"):
            return embedded
        state, outputs = torch.zeros(RANK), []
        for row in torch.cat([embedded, hidden], 1):
            keep, new, output = head.joint_proj(torch.cat([state, row])).view(3, RANK)
            state = torch.lerp(new.tanh(), state, keep.sigmoid())
            outputs.append(output.tanh())
        return torch.stack(outputs)

    def tables(self):
        if not self.lm_head:
            return {}
        members = torch.isin(torch.arange(VOCABULARY), self.ids)
        return {"d2t": self.ids - torch.arange(len(self.ids)), "t2d": members}


class Domino(dflash.DFlashDraftModel):
    pool = 0

    def __init__(self, config):
        super().__init__(config)
        self.first_row = 0 if config.dflash_config["shift_label"] else 1
        self.prefix_gru = nn.GRU(WIDTH, GRU_WIDTH, bias=False, batch_first=True)
        down = nn.Linear(WIDTH + GRU_WIDTH, RANK, bias=False)
        self.embed_proj = nn.Sequential(down, nn.SiLU(), nn.Linear(RANK, VOCABULARY, bias=False))

    def scores(self, target, hidden, previous):
        plain = self.config.dflash_config["pure_draft_prefix_len"]
        base = self.compute_logits(hidden, target.lm_head)
        states, _ = self.prefix_gru(target.get_input_embeddings()(previous))
        correction = self.embed_proj(torch.cat([hidden, states], 1))
        correction[:plain] = 0
        if not self.pool:
            return Scores(base + correction, base + correction)
        sure, possible = _cut(base[plain:].amax(0).expand_as(base), self.pool)
        sure[:plain] = possible[:plain] = True
        return Scores(None, base + correction, sure, possible)


class Scores:
    """What a head makes of each draft's row, given the true token before it."""

    def __init__(self, logits, by_token, sure=None, possible=None, confidence=()):
        self.logits = logits  # as the runtime reports them, if they can be compared
        self.by_token = by_token  # a draft is the best of these among its candidates
        everything = torch.ones_like(by_token, dtype=torch.bool)
        self.sure = everything if sure is None else sure
        self.possible = everything if possible is None else possible
        self.confidence = list(confidence)

    def shortfall(self, drafts):
        """How far the worst of `drafts` is from being its row's best candidate."""
        chosen = self.by_token.masked_fill(~self.possible, -torch.inf)[range(len(drafts)), drafts]
        best = self.by_token.masked_fill(~self.sure, -torch.inf).amax(1)
        return float((best - chosen).max())


def _cut(logits, k, margin=0.05):
    """The tokens that are among each row's best k beyond rounding, and those that may be."""
    edge = logits.topk(k + 1).values[:, -2:]
    return logits > edge[:, 1:] + margin, logits > edge[:, :1] - margin


def dflash2(**settings):
    return _build(DFlash2, "DFlash2DraftModel", DFLASH2, settings)


def dspark(**settings):
    defaults = {"projector_type": "dspark", "markov_rank": RANK, "markov_head_type": "vanilla"}
    defaults |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    return _build(DSpark, "DSparkDraftModel", defaults, settings)


def domino(**settings):
    defaults = {"projector_type": "domino", "gru_hidden_dim": GRU_WIDTH, "emb_dim": RANK}
    defaults |= {"pure_draft_prefix_len": 1, "shift_label": True}
    return _build(Domino, "DFlashDraftModel", defaults, settings)


@torch.no_grad()
def _build(model_class, name, defaults, settings):
    """Every drafter has one causal layer with a window of 40, and one that sees everything."""
    drafter = checkpoints.build_drafter(
        model_class=model_class,
        architectures=[name],
        block_size=settings.pop("block_size", 8),
        dflash_config=defaults | settings,
        use_sliding_window=True,
        sliding_window=40,
        layer_types=["sliding_attention", "full_attention"],
    )
    # Each head must be loud enough to overrule the backbone.
    gains = {"markov_w1": 8, "predecessor": 10, "weight_ih": 8, "embed_proj": 2}
    gains["kernel_projection"] = 0.3
    for key, parameter in drafter.named_parameters():
        parameter *= next((gain for part, gain in gains.items() if part in key), 1)
        if key.endswith("base_kernel"):
            parameter[:, 0] += 1
    return drafter


@torch.no_grad()
def block_states(target, drafter, tokens, anchor):
    """The backbone's output for a whole block, [1, rows, width], computed with no cache."""
    streams = target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    block = torch.tensor([[anchor] + [drafter.mask_token_id] * (drafter.block_size - 1)])
    scale = drafter.config.dflash_config.get("input_embedding_scale", 1.0)
    return drafter(
        target_hidden=dflash.extract_context_feature(streams, drafter.target_layer_ids),
        noise_embedding=target.get_input_embeddings()(block) * scale,
        position_ids=torch.arange(len(tokens) + drafter.block_size)[None],
    )


def hidden_states(target, drafter, tokens, anchor, count):
    """The backbone's rows that predict the first `count` drafts."""
    hidden = block_states(target, drafter, tokens, anchor)
    return hidden[0, drafter.first_row : drafter.first_row + count]


@torch.no_grad()
def score(target, drafter, tokens, anchor, drafts):
    """Each draft is judged after those before it, so one near-tie does not derail the rest."""
    hidden = hidden_states(target, drafter, tokens, anchor, len(drafts))
    return drafter.scores(target, hidden, torch.tensor([anchor, *drafts[:-1]]))
