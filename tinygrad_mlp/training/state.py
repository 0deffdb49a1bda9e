"""The state of a training run, and how it is saved and resumed."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

from tinygrad_mlp.functions.generator import Generator, default_generator
from tinygrad_mlp.trace.journal import Journal
from tinygrad_mlp.training.checkpoints import CheckpointError, FilePath, load, save
from tinygrad_mlp.training.data.batches import Batches
from tinygrad_mlp.training.history import History
from tinygrad_mlp.training.metrics.totals import RunningTotals


@dataclass
class Cursor:
    """How far into an epoch a run is, its shuffling seed, and whether it is compiled."""

    #: Batches done in the epoch under way.
    batches: int = 0
    #: From a checkpoint without a "tally": the rows of those batches, and each figure times rows.
    rows: int = 0
    totals: list[float] = field(default_factory=list)
    shuffle_seed: int | None = None
    #: Whether steps are compiled, and if not all are, the shapes of the batches that are.
    compiled: bool | None = None
    only_shapes: list[tuple[int, ...]] | None = None
    #: Whether they have proved impure. Finding that out again would round one step differently.
    replayed: bool = False


class TrainingState:
    """Everything that a checkpoint of ``fit`` holds."""

    def __init__(self, parts: dict[str, Any], batches: Batches, names: list[str]) -> None:
        #: The model, the optimiser and the scheduler, if any.
        self.parts = {name: part for name, part in parts.items() if part is not None}
        self.batches = batches
        self.position, self.totals = Cursor(), RunningTotals()
        self.history = History({name: [] for name in names})
        self.best_weights: dict[str, Any] | None = None
        #: What must stay the same for the run to be resumed.
        self.job = {
            "optimizer": type(parts["optimizer"]).__name__,
            "scheduler": parts["scheduler"] and type(parts["scheduler"]).__name__,
            "recorded values": names,
            **batches.describe(),
        }
        self._generators: list[Generator] = [default_generator]
        if batches.generator not in (None, default_generator):
            self._generators.append(batches.generator)  # type: ignore[arg-type]
        self.job["generators"] = len(self._generators)
        self._at_epoch_start = self._random_state()

    def start(self) -> None:
        """Begin from the first batch."""
        self.position.shuffle_seed = self.batches.start(None)
        self.mark_epoch_start()

    def mark_epoch_start(self) -> None:
        """Keep the random state, with which an iterable can be made to repeat this epoch."""
        self._at_epoch_start = self._random_state()

    def keeping_random_state(self) -> Journal:
        """A ``with`` block after which the run's generators are as they were before it."""
        journal = Journal()
        journal.save("random", self._random_state, self._set_random_state)
        return journal

    def save(self, path: FilePath) -> None:
        """Write a checkpoint."""
        state = {name: part.state_dict() for name, part in self.parts.items()}
        random = {"now": self._random_state(), "epoch_start": self._at_epoch_start}
        state |= {"best": self.best_weights, "history": self.history, "random": random}
        state |= {"position": vars(self.position), "tally": vars(self.totals)}
        save(state | {"job": self.job}, path)

    def resume(self, path: FilePath) -> None:
        """Continue from a checkpoint. One that does not fit changes nothing."""
        saved = load(path)
        if not isinstance(saved, dict) or not saved.keys() >= {"job", "position", "random"}:
            raise CheckpointError(
                f"{path} was not written by fit(checkpoint=...), so there is no run to resume. "
                "To start from saved weights, use model.load_state_dict(tg.load(path))."
            )
        changes = [
            f"{key} was {saved['job'].get(key)} and is now {now}"
            for key, now in self.job.items()
            if saved["job"].get(key) != now
        ]
        if changes:
            raise CheckpointError(
                f"{path} belongs to another run: {'; '.join(changes)}. To take only its weights, "
                'use model.load_state_dict(tg.load(path)["model"]).'
            )
        self._load_parts(saved)
        self.position, self.best_weights = Cursor(**saved["position"]), saved["best"]
        vars(self.totals).update(saved.get("tally", {}))
        self.history.update(saved["history"])
        self._at_epoch_start = saved["random"]["epoch_start"]
        self._set_random_state(self._at_epoch_start)
        self.batches.start(self.position.shuffle_seed, self.position.batches)
        self._set_random_state(saved["random"]["now"])

    def _load_parts(self, saved: dict[str, Any]) -> None:
        before = {name: copy.deepcopy(part.state_dict()) for name, part in self.parts.items()}
        try:
            for name, part in self.parts.items():
                part.load_state_dict(saved[name])
        except Exception:
            for name, part in self.parts.items():
                part.load_state_dict(before[name])
            raise

    def _random_state(self) -> list[int]:
        return [int(generator.counter) for generator in self._generators]

    def _set_random_state(self, states: list[int]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
