"""What ``fit`` returns."""

from __future__ import annotations

from typing import Any


class History(dict[str, list[float]]):
    """A dict from each name to its value in every epoch.

    The names are ``loss`` and the metrics; the same with ``val_`` in front, if there is validation
    data; and ``lr``, if there is a scheduler. ``pandas.DataFrame(history)`` makes a table of it.
    """

    #: With early stopping: the index of the best epoch.
    best_epoch: int | None = None
    #: Whether early stopping or a callback ended the run.
    stopped_early: bool = False
    #: Whether the steps were given to the compiler.
    compiled: bool = False

    @property
    def epochs(self) -> int:
        """How many epochs have been completed."""
        return len(self.get("loss", ()))

    def plot(self, ax: Any = None) -> Any:
        """Draw the curves with matplotlib, on ``ax`` if one is given."""
        from tinygrad_mlp.viz import plot_history

        return plot_history(self, ax=ax)

    def __repr__(self) -> str:
        last = "".join(f", {name}={values[-1]:.4g}" for name, values in self.items() if values)
        return f"History(epochs={self.epochs}{last})"
