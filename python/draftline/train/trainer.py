"""The training loop: learning-rate schedule, evaluation, and saving and restoring its state."""

import math
import time
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from draftline.convert.drafter import DrafterLayout
from draftline.errors import Error
from draftline.train.backbone import add_backbone, slot_states
from draftline.train.batches import Batch, make_batch, training_batches
from draftline.train.checkpoint import Checkpoint
from draftline.train.corpus import Corpus
from draftline.train.drafter import Drafter, Weights
from draftline.train.evaluate import acceptance
from draftline.train.heads import head_of
from draftline.train.ops import Backend
from draftline.train.optimizer import Optimizer
from draftline.train.process_group import ProcessGroup
from draftline.train.progress import log, progress
from draftline.train.settings import Settings
from draftline.train.target import Target

_WARMUP_STEPS = 100
_EVALUATIONS = 8
_SAMPLE_ANSWERS = 32
_GPU_STEPS_PER_SYNC = 20

# Pretrained weights (--init) get this fraction of the learning rate. At the full rate, a short run
# would only recover from the loss that its first steps cause.
_PRETRAINED_RATE = 0.25


class Trainer:
    """Trains a drafter until its steps or its time are spent."""

    def __init__(
        self,
        target: Target,
        layout: DrafterLayout,
        given: Weights,
        corpus: Corpus,
        settings: Settings,
        checkpoint: Checkpoint,
        group: ProcessGroup,
    ) -> None:
        """`given` holds the weights that start from an earlier drafter's."""
        self._target, self._corpus, self._group = target, corpus, group
        self._settings, self._checkpoint = settings, checkpoint
        self._head = head_of(layout, target)
        self.drafter = drafter = Drafter(layout, target, settings.seed, given)
        add_backbone(drafter, target, self._sample_features(layout))
        self._head.add_parameters(drafter)
        # Different GPUs could round the gains differently.
        group.broadcast_tensors([*drafter.parameters.values(), *drafter.gains.values()])
        by_rate: dict[float, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in drafter.parameters.items():
            by_rate[_PRETRAINED_RATE if name in drafter.pretrained else 1.0][name] = parameter
        self._optimizers = {
            rate: Optimizer(parameters, drafter.tables, target.backend.dtype)
            for rate, parameters in by_rate.items()
        }
        self.step, self._began = 0, group.broadcast(checkpoint.seconds)
        if checkpoint.training_began:
            self._restore()
            log(f"resuming at step {self.step:,}")
        elif self._began >= settings.total_seconds:
            raise ValueError(
                f"the answers took {self._began / 60:.2f} minutes, which leaves none for training; "
                "start again with more minutes"
            )

    def _sample_features(self, layout: DrafterLayout) -> Tensor:
        """Hidden states of answer tokens only: a first token's are hundreds of times larger."""
        target, answers, rows = self._target, self._corpus.training, []
        for answer in answers[:: max(1, len(answers) // _SAMPLE_ANSWERS)]:
            tokens = torch.from_numpy(np.concatenate([answer.prompt, answer.tokens]))
            features = target.features(tokens[None], layout.target_layers)
            rows.append(features[0, len(answer.prompt) :])
        return torch.cat(rows)

    @property
    def _done(self) -> float:
        """The fraction of training that is done."""
        if self._settings.steps is not None:
            return self.step / self._settings.steps
        budget = self._settings.total_seconds - self._began
        return (self._group.broadcast(self._checkpoint.seconds) - self._began) / budget

    def run(self, backend: Backend, batch_tokens: int, save_seconds: float) -> None:
        """Trains with `backend`'s kernels, and saves its state every `save_seconds`."""
        ranks, block_size = self._group.world_size, self.drafter.layout.block_size
        answers, first = self._corpus.training, self.step * ranks + self._group.rank
        batches = training_batches(answers, batch_tokens, self._settings.seed, first, ranks)
        if self.step == 0 and self.drafter.pretrained:
            self._evaluate("before training")
        first_step, sync_steps = self.step + 1, _GPU_STEPS_PER_SYNC if backend.is_gpu else 1
        start = synced = saved = time.monotonic()
        losses, status, evaluations = [], "", int(self._done * _EVALUATIONS)
        with progress("train") as report:
            while (done := self._done) < 1:
                if int(done * _EVALUATIONS) > evaluations:
                    evaluations = int(done * _EVALUATIONS)
                    self._evaluate(status)
                batch = make_batch(*next(batches), block_size, backend)
                losses.append(self._train_step(batch, done, backend))
                if self.step == first_step or len(losses) == sync_steps:
                    loss = float(torch.stack(losses).mean())  # waits for the GPU
                    seconds = (time.monotonic() - synced) / len(losses)
                    status = f"loss {loss:.3f}, {1000 * seconds:,.1f} ms/step"
                    losses, synced = [], time.monotonic()
                    report(done, f"step {self.step:,}, {status}")
                if self.step == first_step:
                    log(f"first step: {status}")
                if time.monotonic() - saved >= save_seconds:
                    self._save()
                    saved = time.monotonic()
        self._save()
        log(f"train: {self.step - first_step + 1:,} steps in {time.monotonic() - start:.1f} s")

    def _train_step(self, batch: Batch, done: float, backend: Backend) -> Tensor:
        weights = self.drafter.weights()
        states = slot_states(self.drafter.layout, weights, self._target, batch, backend)
        objective, loss = self._head.loss(weights, states, batch)
        objective.backward()  # type: ignore[no-untyped-call]
        self._group.all_reduce_gradients(self.drafter.parameters.values())
        self.step += 1
        warmup = min(1.0, self.step / min(_WARMUP_STEPS, (self._settings.steps or math.inf) / 10))
        for rate, optimizer in self._optimizers.items():
            optimizer.step(self._settings.learning_rate * rate * warmup * (1 - done))
        return loss

    @torch.no_grad()
    def _evaluate(self, status: str) -> None:
        if self._group.is_main:
            layout, weights = self.drafter.layout, self.drafter.weights()
            score = acceptance(layout, weights, self._target, self._corpus.held_out)
            log(f"step {self.step:,}: held-out acceptance {score.length:.3f}, {status}")

    def _save(self) -> None:
        parameters = self.drafter.parameters
        if not all(parameter.isfinite().all() for parameter in parameters.values()):
            raise Error(f"training diverged by step {self.step}; lower the learning rate")
        state = {"step": self.step, "began": self._began, "gains": self.drafter.gains}
        optimizers = [optimizer.state() for optimizer in self._optimizers.values()]
        self._checkpoint.save_state({**state, "parameters": parameters, "optimizers": optimizers})

    def _restore(self) -> None:
        state = self._checkpoint.load_state(self._target.backend.device)
        self.step, self._began, self.drafter.gains = state["step"], state["began"], state["gains"]
        for name, parameter in self.drafter.parameters.items():
            parameter.detach().copy_(state["parameters"][name])
        for optimizer, saved in zip(self._optimizers.values(), state["optimizers"], strict=True):
            optimizer.restore(saved)
