"""The training loop."""

import math
import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftline.convert.drafter import DrafterLayout
from draftline.errors import Error
from draftline.train.backbone import add_backbone, block_states, slot_states
from draftline.train.batches import Batch, training_batches
from draftline.train.checkpoint import Checkpoint
from draftline.train.corpus import Corpus
from draftline.train.drafter import Drafter, Weights
from draftline.train.evaluate import acceptance
from draftline.train.heads import head_of
from draftline.train.ops import Backend
from draftline.train.optimizer import Optimizer
from draftline.train.progress import progress, say
from draftline.train.settings import Settings
from draftline.train.target import Target
from draftline.train.team import Team

_WARMUP_STEPS = 100
_EVALUATIONS = 8
_SAMPLE_ANSWERS = 32
_GPU_STEPS_PER_SYNC = 20

# Weights that were trained before restart at this share of the learning rate. At the full rate a
# short run would be spent winning back what its first steps had shaken loose.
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
        team: Team,
    ) -> None:
        """`given` holds the weights that start from an earlier drafter's."""
        self._target, self._corpus, self._team = target, corpus, team
        self._settings, self._checkpoint = settings, checkpoint
        self._head = head_of(layout, target)
        self.drafter = drafter = Drafter(layout, target, settings.seed, given)
        add_backbone(drafter, target, self._sample_features(layout))
        self._head.add_parameters(drafter)
        # Unlike GPUs would not round the gains alike.
        team.copy_from_leader([*drafter.parameters.values(), *drafter.gains.values()])
        by_rate: dict[float, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in drafter.parameters.items():
            by_rate[_PRETRAINED_RATE if name in drafter.pretrained else 1.0][name] = parameter
        self._optimizers = {
            rate: Optimizer(parameters, drafter.tables, target.backend.dtype)
            for rate, parameters in by_rate.items()
        }
        self.step = 0
        self._began = team.agree(checkpoint.seconds)
        if checkpoint.training_began:
            self._restore(checkpoint.load_state(target.backend.device))
            say(f"resuming at step {self.step:,}")
        elif self._began >= settings.total_seconds:
            raise ValueError(
                f"the answers took {self._began / 60:.2f} minutes, which leaves none for training; "
                "start again with more minutes"
            )

    def _sample_features(self, layout: DrafterLayout) -> Tensor:
        """The taps of answer tokens only: a sequence's first token is hundreds of times larger."""
        target, answers = self._target, self._corpus.training
        rows = []
        for answer in answers[:: max(1, len(answers) // _SAMPLE_ANSWERS)]:
            tokens = target.backend.upload(np.concatenate([answer.prompt, answer.tokens]))
            features = target.features(tokens[None], layout.target_layers, target.backend)
            rows.append(features[0, len(answer.prompt) :])
        return torch.cat(rows)

    @property
    def _done(self) -> float:
        """The share of training that is over."""
        if self._settings.steps is not None:
            return self.step / self._settings.steps
        budget = self._settings.total_seconds - self._began
        return (self._team.agree(self._checkpoint.seconds) - self._began) / budget

    def run(self, backend: Backend, batch_tokens: int, save_seconds: float) -> None:
        """Trains with `backend`'s kernels, and saves its state every `save_seconds`."""
        batches = training_batches(
            self._corpus.training,
            batch_tokens=batch_tokens,
            block_size=self.drafter.layout.block_size,
            seed=self._settings.seed,
            first=self.step * self._team.size + self._team.rank,
            stride=self._team.size,
            backend=backend,
        )
        if self.step == 0 and self.drafter.pretrained:
            self._evaluate("before training")
        meter = _Meter(_GPU_STEPS_PER_SYNC if backend.is_gpu else 1)
        saved, evaluations = time.monotonic(), int(self._done * _EVALUATIONS)
        with progress("train") as report:
            while (done := self._done) < 1:
                if int(done * _EVALUATIONS) > evaluations:
                    evaluations = int(done * _EVALUATIONS)
                    self._evaluate(meter.status)
                batch = next(batches)
                if meter.add(batch, self._learn(batch, done, backend)):
                    report(done, f"step {self.step:,}, {meter.status}")
                if time.monotonic() - saved >= save_seconds:
                    self._save()
                    saved = time.monotonic()
        self._save()
        say(f"train: {meter.totals()}")

    def _learn(self, batch: Batch, done: float, backend: Backend) -> Tensor:
        target, layout = self._target, self.drafter.layout
        with torch.no_grad():
            features = target.features(batch.tokens, layout.target_layers, backend)
        weights = self.drafter.weights()
        states = block_states(layout, weights, features, batch, target.embedding, backend)
        objective, loss = self._head.loss(weights, slot_states(states), batch)
        objective.backward()  # type: ignore[no-untyped-call]
        self._team.sum_gradients(self.drafter.parameters.values())
        self.step += 1
        warmup = min(1.0, self.step / min(_WARMUP_STEPS, (self._settings.steps or math.inf) / 10))
        for rate, optimizer in self._optimizers.items():
            optimizer.step(self._settings.learning_rate * rate * warmup * (1 - done))
        return loss

    def _evaluate(self, status: str) -> None:
        if not self._team.leads:
            return
        with torch.no_grad():
            weights = self.drafter.weights()
        score = acceptance(self.drafter.layout, weights, self._target, self._corpus.held_out)
        say(f"step {self.step:,}: held-out acceptance {score.length:.3f}, {status}")

    def _save(self) -> None:
        parameters = self.drafter.parameters
        if not all(parameter.isfinite().all() for parameter in parameters.values()):
            raise Error(f"training diverged by step {self.step}; lower the learning rate")
        self._checkpoint.save_state(
            {
                "step": self.step,
                "began": self._began,
                "parameters": parameters,
                "gains": self.drafter.gains,
                "optimizers": [optimizer.state() for optimizer in self._optimizers.values()],
            }
        )

    def _restore(self, state: dict[str, Any]) -> None:
        self.step, self._began, self.drafter.gains = state["step"], state["began"], state["gains"]
        for name, parameter in self.drafter.parameters.items():
            parameter.detach().copy_(state["parameters"][name])
        for optimizer, saved in zip(self._optimizers.values(), state["optimizers"], strict=True):
            optimizer.restore(saved)


class _Meter:
    """Loss and throughput, read from the device only every so many steps."""

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._start = self._last_read = time.monotonic()
        self._steps = self._tokens = self._blocks = 0
        self._losses: list[Tensor] = []
        self._loss = self._step_seconds = math.nan

    def add(self, batch: Batch, loss: Tensor) -> bool:
        """Counts a step, and says whether there are new figures."""
        self._steps += 1
        self._tokens += batch.tokens.numel()
        self._blocks += batch.anchors.numel()
        self._losses.append(loss)
        if self._steps > 1 and len(self._losses) < self._interval:
            return False
        self._loss = float(torch.stack(self._losses).mean())
        now = time.monotonic()
        self._step_seconds = (now - self._last_read) / len(self._losses)
        self._last_read, self._losses = now, []
        if self._steps == 1:
            say(f"first step: {self.status}")
        return True

    @property
    def status(self) -> str:
        return f"loss {self._loss:.3f}, {1000 * self._step_seconds:,.1f} ms/step"

    def totals(self) -> str:
        return (
            f"{self._steps:,} steps, {self._tokens:,} tokens and {self._blocks:,} blocks "
            f"in {time.monotonic() - self._start:.1f} s"
        )
