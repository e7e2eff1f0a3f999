"""The arithmetic of training: hidden states, generation, the block pass, heads and loss."""

import hashlib
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers

import draftline
from draftline import _core
from draftline.synth.weights import synthesize
from draftline.train import loss
from draftline.train.backbone import add_backbone, block_states, slot_states
from draftline.train.batches import anchor_positions, make_batch, training_batches
from draftline.train.drafter import Drafter
from draftline.train.evaluate import Acceptance, acceptance, count_steps, greedy_drafts
from draftline.train.export import read_drafter, write_drafter
from draftline.train.generate import TEACHER_TEMPERATURE, Answer, answer_together
from draftline.train.generate import answer as generate
from draftline.train.heads import head_of
from draftline.train.ops import Backend, top_ids
from draftline.train.optimizer import Optimizer, orthogonalize
from draftline.train.plan import inherit, new_layout
from draftline.train.settings import KINDS, Settings
from draftline.train.target import Target
from support import checkpoints

CPU = Backend.open("cpu")
BLOCK = 4
VERSION_0_1_ORDERS = dict(zip(KINDS, ("22120fa4", "fa97e55c", "565e9f77", "910c39f2"), strict=True))

# The parts of a tensor's name in a GGUF file, and in a checkpoint.
NAMES = {
    "blk.": "layers.",
    "token_embd": "embed_tokens",
    "attn_conv": "attention_conv",
    "ffn_conv": "mlp_conv",
    "conv_base": "conv.base_kernel",
    "conv_proj": "conv.kernel_projection",
    "selector_hidden": "candidate_selector.hidden_projection",
    **{f"selector_{x}": f"candidate_selector.{x}_codebook" for x in ("predecessor", "successor")},
    "enc.output_norm": "hidden_norm",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"attn_{x}.": f"self_attn.{x}_proj." for x in "qkv"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def checkpoint_name(name):
    for ours, theirs in NAMES.items():
        name = name.replace(ours, theirs)
    return name


def load(path, backend=CPU):
    return Target(_core.GgufFile(str(path)), backend)


@pytest.fixture(scope="module")
def target_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("target") / "tiny.gguf"
    synthesize("tiny-llama", "F32", path)
    return path


@pytest.fixture(scope="module")
def target(target_path):
    return load(target_path)


@pytest.fixture(scope="module")
def prompts():
    random = np.random.default_rng(0)
    return [
        random.integers(6, 500, size, dtype=np.int32) for size in (3, 17, 9, 1, 12, 5, 20, 8) * 2
    ]


@pytest.fixture(scope="module")
def answers(target, prompts):
    """Of many lengths."""
    whole = zip(
        generate(target.model, prompts, 40), [30, 5, 23, 12, 40, 17, 2, 18] * 2, strict=True
    )
    return [Answer(a.prompt, a.tokens[:n], a.candidates[:n], a.probabilities[:n]) for a, n in whole]


def start_drafter(target, layout, given, seed=0):
    random = torch.Generator().manual_seed(seed)
    drafter = Drafter(layout, target, seed, given)
    add_backbone(
        drafter,
        target,
        torch.randn(2, len(layout.target_layers) * layout.backbone.hidden_size, generator=random),
    )
    head_of(layout, target).add_parameters(drafter)
    return drafter


@pytest.fixture
def kind():
    return "dflash"


@pytest.fixture
def drafter(target, kind):
    """A drafter with no weight left at zero or one."""
    random = torch.Generator().manual_seed(0)
    layout = new_layout(target, Settings(kind=kind, layers=2, block_size=BLOCK), mask_token=3)
    if kind == "dflash2":  # with two taps, they could be confused with the two sides
        layout = replace(layout, draft_head=replace(layout.draft_head, kernel_size=3))
    drafter = start_drafter(target, layout, {})
    for name, parameter in drafter.parameters.items():
        noise = torch.randn(parameter.shape, generator=random)
        spread = 1.0 if name in drafter.tables else 0.5 * parameter.shape[-1] ** -0.5
        parameter.detach().mul_(1 + torch.rand(parameter.shape, generator=random))
        parameter.detach().add_(noise, alpha=spread)
    return drafter


def states_of(drafter, weights, target, batch):
    return slot_states(drafter.layout, weights, target, batch, target.backend)


def whole_batch(answers, backend=CPU):
    return make_batch(answers, [anchor_positions(answer) for answer in answers], BLOCK, backend)


@pytest.mark.parametrize("variant", ["qwen35moe", "gemma4-e2b"])
def test_hidden_states_match_transformers(tmp_path, variant):
    model = checkpoints.build_target(variant)
    target = load(checkpoints.converted(checkpoints.save(model, tmp_path / "model")))
    # The second text is split between two passes of the runtime.
    tokens = torch.from_numpy(
        np.random.default_rng(0).integers(checkpoints.VOCABULARY, size=(2, 260))
    )
    with torch.no_grad():
        states = model(tokens, output_hidden_states=True).hidden_states
    expected = torch.cat([states[3], states[0], states[1]], dim=-1).flatten(0, 1)
    errors = (target.features(tokens, (3, 0, 1)).flatten(0, 1) - expected).norm(dim=1)
    # A near-tie between two experts may fall the other way.
    assert (errors < 0.01 * expected.norm(dim=1)).float().mean() > 0.97


@pytest.mark.parametrize("sampled", [False, True])
def test_answers_follow_the_target(target, prompts, sampled):
    answers = generate(target.model, prompts[:8], 20, range(8) if sampled else None)
    departures = np.zeros(20, int)
    for each in answers:
        text = [*each.prompt.tolist(), *each.tokens.tolist()]
        logits = torch.from_numpy(target.model.session().eval(text))
        best = logits[len(each.prompt) - 1 : -1].topk(each.candidates.shape[1])
        assert each.candidates.tolist() == best.indices.tolist()
        expected = (best.values / TEACHER_TEMPERATURE).softmax(-1)
        np.testing.assert_allclose(each.probabilities, expected, atol=1e-3)
        assert each.tokens[-1] in target.model.end_tokens or len(each.tokens) == 20
        departures[: len(each.tokens)] += each.tokens != each.candidates[:, 0]
    assert departures[:6].mean() > 2 * departures[6:].mean() if sampled else not departures.any()


@pytest.mark.parametrize("count", [2, 7])
def test_copies_of_the_target_give_its_own_answers(target, prompts, count):
    seeds = list(range(count))
    same = (target.model.path, None, target.model.device)
    with draftline.Model(*same) as second, draftline.Model(*same) as third:
        together = answer_together([target.model, second, third], prompts[:count], 20, seeds)
    for got, wanted in zip(
        together, generate(target.model, prompts[:count], 20, seeds), strict=True
    ):
        np.testing.assert_equal(vars(got), vars(wanted))


@pytest.mark.parametrize("vocabulary", [509, 2048, 3001])
def test_top_ids_is_topk(vocabulary):
    logits = torch.randn(16, vocabulary, generator=torch.Generator().manual_seed(0)) - 10
    logits[0, -8:] += 10  # all in one chunk
    assert torch.equal(top_ids(logits, 8), logits.topk(8).indices)


def test_slots_are_supervised_inside_the_answer_and_up_to_a_drawn_token():
    greedy = np.arange(10, 16, dtype=np.int32)
    tokens = np.array([10, 11, 99, 13, 14, 15], dtype=np.int32)
    candidates = greedy[:, None] + 20 * np.arange(8, dtype=np.int32)
    answer = Answer(np.array([1, 2]), tokens, candidates, np.zeros((6, 8), dtype=np.float16))
    batch = whole_batch([answer])
    assert batch.anchors[0, :6].tolist() == [2, 3, 4, 5, 6, 0]
    assert batch.previous[0, :3].tolist() == [[10, 11, 99], [11, 99, 13], [99, 13, 14]]
    assert (batch.candidates[0, :6, :, 0] * batch.supervised[0, :6]).tolist() == [
        [11, 12, 0],
        [12, 0, 0],
        [13, 14, 15],
        [14, 15, 0],
        [15, 0, 0],
        [0, 0, 0],
    ]


def test_batches_resume_in_any_epoch(answers):
    def anchors(first, count, stride=1):
        batches = training_batches(answers, 128, 0, first, stride)
        return [np.concatenate(next(batches)[1]).tolist() for _ in range(count)]

    whole = anchors(0, 20)
    assert whole[11:] == anchors(11, 9)
    assert whole[2::3] == anchors(2, 6, stride=3)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
@torch.no_grad()
def test_blocks_match_the_dflash_package(target, target_path, kind, drafter, answers, tmp_path):
    reference = pytest.importorskip("dflash.model")
    path = tmp_path / "drafter.gguf"
    write_drafter(path, drafter.layout, drafter.weights(), _core.GgufFile(target_path), "Q8_0")
    keys = _core.GgufFile(str(path)).metadata()
    config = transformers.Qwen3Config(
        hidden_size=keys["dflash.embedding_length"],
        intermediate_size=keys["dflash.feed_forward_length"],
        num_hidden_layers=keys["dflash.block_count"],
        num_attention_heads=keys["dflash.attention.head_count"],
        num_key_value_heads=keys["dflash.attention.head_count_kv"],
        head_dim=keys["dflash.attention.key_length"],
        rms_norm_eps=keys["dflash.attention.layer_norm_rms_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": keys["dflash.rope.freq_base"]},
        num_target_layers=target.layers,
        vocab_size=keys["dflash.vocab_size"],
        dflash_config={
            "target_layer_ids": [tap - 1 for tap in keys["dflash.target_layers"]],
            **{key[7:]: keys[key] for key in keys if key.startswith(("dflash.conv", "dflash.sel"))},
        },
    )
    model = (reference.DFlash2DraftModel if kind == "dflash2" else reference.DFlashDraftModel)(
        config
    )
    model.load_state_dict(
        {
            checkpoint_name(t.name): torch.tensor(gguf.dequantize(t.data, t.tensor_type))
            for t in gguf.GGUFReader(path).tensors
        }
    )

    batch = whole_batch(answers)
    features = target.features(batch.tokens, keys["dflash.target_layers"])
    stored = read_drafter(path, drafter.layout, CPU)
    states = block_states(drafter.layout, stored, features, batch, target.embedding, CPU)
    drafts = greedy_drafts(drafter.layout, stored, target, batch)
    masks = [keys["tokenizer.ggml.mask_token_id"]] * (keys["dflash.block_size"] - 1)
    for group, block in batch.anchors.nonzero()[::7]:
        owner, anchor = batch.owners[group], batch.anchors[group, block]
        expected = model(
            position_ids=torch.arange(anchor + BLOCK)[None],
            noise_embedding=target.embedding[[int(batch.tokens[owner, anchor]), *masks]][None],
            target_hidden=features[owner, :anchor][None],
        )
        torch.testing.assert_close(states[group, block], expected[0], atol=1e-4, rtol=0)
        if kind == "dflash2":
            token = batch.tokens[owner, anchor][None]
            path_, *_ = model.propose(expected[:, 1:], token, lambda h: h @ target.head.T, 0.0)
            assert drafts[group, block].tolist() == path_[0].tolist()

    trained = block_states(
        drafter.layout, drafter.weights(), features, batch, target.embedding, CPU
    )
    assert 0 < (states - trained).norm() < 0.05 * trained.norm()


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_block_sees_only_the_context_below_its_anchor(target, drafter, answers):
    batch = whole_batch(answers)
    group = int(batch.anchors.count_nonzero(dim=1).argmax())
    owner, anchor = int(batch.owners[group]), int(batch.anchors[group, 5])
    features = target.features(batch.tokens, drafter.layout.target_layers).requires_grad_()
    # Numbering the tokens gives each an embedding row of its own, whose gradient shows its use.
    numbered = 4 + torch.arange(batch.tokens.numel()).view_as(batch.tokens)
    table = torch.randn(4 + numbered.numel(), target.hidden_size, requires_grad=True)
    previous = numbered[batch.owners[:, None], batch.anchors][..., None]
    batch = replace(batch, tokens=numbered, previous=previous)
    states = block_states(drafter.layout, drafter.weights(), features, batch, table, CPU)
    states[group, 5].sum().backward()
    assert features.grad.any(dim=-1).nonzero().tolist() == [[owner, t] for t in range(anchor)]
    assert table.grad.any(dim=-1).nonzero()[:, 0].tolist() == [3, numbered[owner, anchor]]


@pytest.mark.parametrize("rank", [0, 4])
def test_cross_entropy_matches_autograd(answers, monkeypatch, rank):
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 7 * (BLOCK - 1) * 509)
    torch.manual_seed(0)
    batch = whole_batch(answers[:3])
    inputs = torch.randn(*batch.supervised.shape, 8 + rank, requires_grad=True)
    head, table = torch.randn(509, 8), torch.randn(509, rank, requires_grad=True)
    fit = loss.distill(inputs, head, batch, table=table if rank else None, keep=2)

    log_all = (inputs @ torch.cat([head, table], dim=1).T).log_softmax(-1)
    log_student = log_all.gather(-1, batch.candidates)
    weights = loss.slot_weights(log_student[..., 0].detach().exp(), batch.supervised)
    expected = -(weights[..., None] * batch.probabilities * log_student).sum()
    best = log_all.exp().topk(2)
    torch.testing.assert_close(tuple(fit), (expected, log_student.exp(), best.indices, best.values))
    trained = (inputs, table) if rank else (inputs,)
    torch.testing.assert_close(
        torch.autograd.grad(3 * fit.objective, trained),
        torch.autograd.grad(3 * expected, trained),
        atol=1e-3,
        rtol=1e-3,
    )


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_head_is_taught_from_earlier_tokens_only(target, drafter, answers):
    batch, weights = whole_batch(answers[:2]), drafter.weights()
    states = states_of(drafter, weights, target, batch)

    def second_slot_loss(changed_slot):
        """Slots 0 and 1 are supervised, and one slot's token is changed wherever it is an input."""
        previous = batch.previous.clone()
        if changed_slot is not None:
            previous[..., changed_slot + 1] += 1
        supervised = batch.supervised & (torch.arange(BLOCK - 1) < 2)
        changed = replace(batch, previous=previous % 509, supervised=supervised)
        return head_of(drafter.layout, target).loss(weights, states, changed).objective

    assert second_slot_loss(0) != second_slot_loss(None) == second_slot_loss(1)


@pytest.mark.parametrize("kind", ["dspark", "domino"])
@torch.no_grad()
def test_teacher_forcing_on_its_own_drafts_scores_those_drafts(
    target, kind, drafter, answers, monkeypatch
):
    batch, weights, fits = whole_batch(answers[:4]), drafter.weights(), []
    drafts = greedy_drafts(drafter.layout, weights, target, batch)
    forced = replace(batch, previous=torch.cat([batch.previous[..., :1], drafts[..., :-1]], dim=-1))

    def keeping_the_best(*arguments, **options):
        fits.append(loss.distill(*arguments, **options, keep=1))
        return fits[0]

    monkeypatch.setattr(f"draftline.train.heads.{kind}.distill", keeping_the_best)
    states = states_of(drafter, weights, target, batch)
    head_of(drafter.layout, target).loss(weights, states, forced)
    assert torch.equal(fits[0].best_ids[..., 0], drafts)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_runtime_drafts_what_training_does(
    target, target_path, kind, drafter, answers, placement, tmp_path
):
    path, weights = tmp_path / "drafter.gguf", drafter.weights()
    write_drafter(path, drafter.layout, weights, _core.GgufFile(target_path), "F32")
    answer = max(answers, key=len)
    batch, anchors = whole_batch([answer]), anchor_positions(answer)
    expected = greedy_drafts(drafter.layout, weights, target, batch).flatten(0, 1)[: len(anchors)]
    plain = (states_of(drafter, weights, target, batch) @ target.head.T).argmax(-1).flatten(0, 1)
    if kind != "dflash":
        assert (expected != plain[: len(anchors)]).any(dim=1).float().mean() > 0.5

    tokens, agreed = batch.tokens[0].tolist(), 0
    with draftline.Model(target_path, path, **placement) as model:
        session = model.session(draft_tokens=BLOCK - 1)
        for anchor, drafts in zip(anchors, expected.tolist(), strict=True):
            session.eval(tokens[len(session.tokens) : anchor])
            agreed += session.propose(tokens[anchor]) == drafts
    # The runtime caches keys and values as fp16, so a near-tie may fall the other way.
    assert agreed >= 0.9 * len(anchors) > 30


@pytest.mark.parametrize("kind", ["dspark"])
def test_the_confidence_that_is_trained_is_the_runtime_s(
    target, target_path, drafter, answers, placement, tmp_path
):
    path, weights = tmp_path / "drafter.gguf", drafter.weights()
    write_drafter(path, drafter.layout, weights, _core.GgufFile(target_path), "F32")
    answer = max(answers, key=len)
    with draftline.Model(target_path, path, **placement) as model:
        session = model.session(draft_tokens=BLOCK - 1)
        session.eval(answer.prompt.tolist())
        confidence = session.native.propose(int(answer.tokens[0])).confidence[0]

    # With no teacher, only the confidence head has a loss, and its label is zero.
    batch = make_batch([answer], [anchor_positions(answer)[:1]], BLOCK, CPU)
    batch = replace(batch, probabilities=torch.zeros_like(batch.probabilities))
    states = states_of(drafter, weights, target, batch)
    objective = head_of(drafter.layout, target).loss(weights, states, batch).objective
    assert objective.item() == pytest.approx(-np.log1p(-confidence), rel=0.02)


@pytest.mark.parametrize(
    ("kind", "new_kind"), [*(("dflash", kind) for kind in KINDS), ("dspark",) * 2, ("domino",) * 2]
)
def test_a_drafter_starts_with_the_drafts_of_its_file(
    target, target_path, drafter, new_kind, answers, tmp_path
):
    path, batch = tmp_path / "drafter.gguf", whole_batch(answers[:4])
    write_drafter(path, drafter.layout, drafter.weights(), _core.GgufFile(target_path), "Q8_0")
    stored = read_drafter(path, drafter.layout, CPU)
    layout, given = inherit(
        _core.GgufFile(path), target, _core.GgufFile(target_path), Settings(kind=new_kind)
    )
    # Another seed samples other features, so the gains are not those folded into the file.
    started = start_drafter(target, layout, given, seed=1)
    assert torch.equal(
        greedy_drafts(layout, started.weights(), target, batch),
        greedy_drafts(drafter.layout, stored, target, batch),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_parameters_keep_the_order_of_stored_optimizer_states(drafter, kind):
    """state.pt holds momenta by position, so in another order they would go to other weights."""
    digest = hashlib.sha256(" ".join(drafter.parameters).encode()).hexdigest()[:8]
    assert digest == VERSION_0_1_ORDERS[kind]


def test_a_slot_weighs_what_depends_on_it():
    weights = loss.slot_weights(torch.tensor([1.0, 0.0, 0.5, 1.0]), torch.arange(4) < 3)
    assert weights.tolist() == [1 + 0.5 + 0.375, 0.5 + 0.375, 0.375, 0]


def test_orthogonalize_evens_out_singular_values():
    torch.manual_seed(0)
    matrices = torch.randn(2, 16, 48) * torch.logspace(0, 1.5, 16)[:, None]
    matrices[1] *= 1000
    values = torch.linalg.svdvals(orthogonalize(matrices))
    assert 0.6 < values.min() <= values.max() < 1.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_moves_the_rows_of_tokens_that_occur(dtype):
    parameters = {name: torch.zeros(4, 8, requires_grad=True) for name in ("matrix", "table")}
    for parameter in parameters.values():
        parameter.grad = torch.eye(4, 8) * torch.tensor([[1.0], [1.0], [1e-2], [1e-2]])
    Optimizer(parameters, ["table"], dtype).step(0.1)
    matrix, table = (-parameter.diagonal() for parameter in parameters.values())
    assert matrix[2] > 0.5 * matrix[0] > 0
    assert 0 < table[2] < 0.2 * table[0]


def test_steps_skip_the_accepted_drafts():
    assert count_steps([2, 0, 0, 0, 3, 9, 9, 9, 0]) == 4  # anchors 0, 3, 4 and 8


@torch.no_grad()
def test_acceptance_is_that_of_decoding_block_by_block(target, drafter, answers):
    layout, weights = drafter.layout, drafter.weights()

    def draft(answer, anchor):
        batch = make_batch([answer], [np.array([anchor])], BLOCK, CPU)
        features = target.features(batch.tokens, layout.target_layers)
        states = block_states(layout, weights, features, batch, target.embedding, CPU)
        return (states[0, 0, 1:] @ target.head.T).argmax(-1).numpy()

    # An untrained drafter is never right, so write answers that take 0, 1, 2, ... of its drafts.
    planted, passes = [], 0
    for answer in sorted(answers, key=len)[-2:]:
        tokens = answer.tokens.copy()
        answer = replace(answer, tokens=tokens, candidates=np.zeros_like(answer.candidates))
        done = 0
        while done < len(tokens) - 1:
            drafts = np.append(draft(answer, len(answer.prompt) + done), 0)
            taken = passes % BLOCK
            drafts[taken] = (drafts[taken] + 1) % layout.backbone.vocab_size
            committed = drafts[: min(taken + 1, len(tokens) - 1 - done)]
            tokens[done + 1 : done + 1 + len(committed)] = committed
            done, passes = done + len(committed), passes + 1
        answer.candidates[:, 0] = tokens
        planted.append(answer)
    drafted = sum(len(answer.tokens) - 1 for answer in planted)
    assert acceptance(layout, weights, target, planted) == Acceptance(drafted, passes)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_precision_tracks_float32(target, target_path, drafter, answers):
    half = load(target_path, replace(CPU, dtype=torch.bfloat16))
    short = [min(answers, key=lambda answer: abs(len(answer.tokens) - 12))]

    def gradient(target):
        backend, layout = target.backend, drafter.layout
        batch = whole_batch(short, backend)
        weights = drafter.weights()
        states = states_of(drafter, weights, target, batch)
        objective = head_of(layout, target).loss(weights, states, batch).objective
        drafts = head_of(layout, target).draft(weights, states[0], batch.previous[0, :, 0])
        assert drafts.shape == batch.previous[0].shape
        gradients = torch.autograd.grad(objective, list(drafter.parameters.values()))
        return torch.cat([gradient.flatten() for gradient in gradients])

    assert torch.cosine_similarity(gradient(half), gradient(target), dim=0) > 0.99
