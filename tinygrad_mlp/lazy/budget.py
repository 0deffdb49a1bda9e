"""When to compile a stretch, and when to stop looking for any. It all goes by counts.

Times are estimates in microseconds, from the number and the sizes of the ops.
"""

from __future__ import annotations

from tinygrad_mlp.lazy.entries import Entry, Tally

_COMPILING, _COMPILING_AN_OP = 80_000.0, 100.0
_TRACING = 10  # runs that compiling is worth, even for the largest stretch
_ENOUGH_RUNS = 300  # even for the smallest
_FEWEST_SIGHTINGS = 4
_COUNTING_AN_OP, _ADDING_AN_OP = 3.0, 10.0
_SHARE = 0.1  # of NumPy's time, that counting may take
_MOST_CREDIT, _CREDIT_ON_WAKING = 30_000.0, 3_000.0
_SPARE_PROGRAMS = 16


class Budget:
    """Keeps what replay costs small beside what it saves.

    Counting slows an op down, so replay watches a sample of the stretches, and sleeps in between.
    One is compiled once NumPy is likely to have spent half of the compiler's time on it. With
    ``patience``, it is compiled after that many runs instead, for as long as that pays.
    """

    def __init__(self, patience: int | None) -> None:
        self.patience = patience
        self._credit = _CREDIT_ON_WAKING if patience is None else _MOST_CREDIT
        #: The time of the stretches that have been watched, and that of the sleeps.
        self._watched = self._slept = 0.0
        #: How many stretches to watch before each sleep, at least, and how many have been.
        self._sample, self._counted = 2 if patience is None else 8, 0
        #: How many more programs may be made early, until some of those have been of use.
        self._spare = _SPARE_PROGRAMS

    @property
    def at_first_sight(self) -> bool:
        """Whether even a new stretch is to run natively."""
        return self.patience == 0 and self._spare > 0

    def is_due(self, end: Entry, tally: Tally) -> bool:
        """Whether to compile the stretch that has just ended."""
        if self.patience is not None and tally.runs > self.patience and self._spare > 0:
            self._spare -= 1
            return True
        if tally.runs == 1:
            tally.since = self._watched, self._slept
        return tally.runs >= _FEWEST_SIGHTINGS and self._runs_to_go(end, tally) < 0

    def _runs_to_go(self, end: Entry, tally: Tally) -> float:
        watched, slept = self._watched - tally.since[0], self._slept - tally.since[1]
        runs = (tally.runs - 1) * (1 + slept / max(watched, 1))
        compiling = _COMPILING + end.length * _COMPILING_AN_OP
        return min(_TRACING + compiling / 2 / max(end.cost, 1), _ENOUGH_RUNS) - runs

    def note_new(self, ops: int) -> None:
        """These many ops had not been seen before."""
        self._credit -= ops * _ADDING_AN_OP

    def note_native(self, end: Entry, tally: Tally) -> None:
        """A stretch has run natively."""
        self._watched += end.cost
        if self._credit < _MOST_CREDIT:
            self._credit += end.cost / 2
        if tally.runs == 4:
            self._spare = min(self._spare + 1, _SPARE_PROGRAMS)

    def note_counted(self, end: Entry, tally: Tally) -> float:
        """A stretch has run on NumPy. Return for how long to let ops pass unseen."""
        self._watched += end.cost
        self._counted += 1
        self._credit += end.cost * _SHARE - end.length * _COUNTING_AN_OP
        self._credit = min(self._credit, _MOST_CREDIT)
        if tally.program:  # which has just been made, and will soon repay any debt
            self._credit = max(self._credit, _CREDIT_ON_WAKING)
        if self._credit >= 0 or self._counted < self._sample:
            return 0
        sleep = (_CREDIT_ON_WAKING - self._credit) / _SHARE
        if tally.runs > 1 and not tally.refusal:  # wake when it may be due
            return min(sleep, self._runs_to_go(end, tally) * end.cost)
        return sleep

    def note_slept(self, time: float) -> None:
        """Ops have passed unseen."""
        self._slept += time
        self._credit, self._counted = min(self._credit + time * _SHARE, _MOST_CREDIT), 0
