"""What all distributions share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.distributions.constraints import Constraint, is_dependent
from tinygrad_mlp.distributions.utils import derived, lazy_property, require
from tinygrad_mlp.functions.sampling import without_gradient

Shape = Sequence[int]


class Distribution:
    """A batch of probability distributions.

    A sample has the shape ``sample_shape + batch_shape + event_shape``, and ``log_prob`` gives one
    number for each event. A subclass sets its parameters, calls ``__init__``, and defines what it
    can of ``rsample`` or ``sample``, ``log_prob``, ``entropy``, ``cdf`` and ``icdf``.

    Args:
        batch_shape: The shape of the batch.
        event_shape: The shape of one draw from one distribution.
        validate_args: Whether to check parameters against ``arg_constraints``, and values against
            ``support``. By default, yes.
    """

    has_rsample = False
    has_enumerate_support = False
    #: The set that each parameter must lie in, by the name of its attribute.
    arg_constraints: Mapping[str, Constraint] = {}
    #: The set that samples lie in.
    support: Any = None
    _validate_args = True
    #: What ``register_kl`` has registered. It is here so that the compiler finds and guards it.
    _divergences: dict[tuple[type, type], Any] = {}

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            for name in self._parameter_names():
                self._validate(name, getattr(self, name), self.arg_constraints[name])
        super().__init__()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Choose whether distributions check their parameters and values, unless they are told."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args takes True or False, not {value!r}.")
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one distribution."""
        return self._event_shape

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation of each element."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws through which no gradient flows."""
        return without_gradient(self.rsample, sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws that are differentiable functions of the parameters."""
        raise self._lacks("rsample")

    def sample_n(self, n: int) -> Tensor:
        """``sample((n,))``."""
        return self.sample((n,))

    def log_prob(self, value: Any) -> Tensor:
        """The logarithm of the density, or of the probability, at ``value``."""
        raise self._lacks("log_prob")

    def cdf(self, value: Any) -> Tensor:
        """The probability of a draw of at most ``value``."""
        raise self._lacks("cdf")

    def icdf(self, value: Any) -> Tensor:
        """The inverse of ``cdf``."""
        raise self._lacks("icdf")

    def entropy(self) -> Tensor:
        """The expected value of ``-log_prob``."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All possible values along a new first dimension, for the whole batch if ``expand``."""
        raise self._lacks("enumerate_support")

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        """The same distribution with a larger batch. The parameters are not copied."""
        new = object.__new__(type(self)) if _instance is None else _instance
        batch_shape, batched = Size(batch_shape), self._batched()
        if not batched:
            raise self._lacks("expand")
        for name, part in vars(self).items():
            if name in batched and name not in vars(new):
                shape = part.batch_shape if isinstance(part, Distribution) else part.shape
                part = part.expand(batch_shape + shape[len(self._batch_shape) :])
            vars(new).setdefault(name, part)
        new._batch_shape = batch_shape
        return new

    def __repr__(self) -> str:
        parts = {name: getattr(self, name) for name in self._batched()}
        for name, part in parts.items():
            if isinstance(part, Tensor):
                parts[name] = part.tolist() if part.numel() == 1 else f"shape {tuple(part.shape)}"
        return f"{type(self).__name__}({', '.join(f'{name}: {x}' for name, x in parts.items())})"

    def _batched(self) -> list[str]:
        """The attributes whose shapes start with the batch's."""
        return [
            name
            for name, part in vars(self).items()
            if isinstance(part, Distribution)
            or (isinstance(part, Tensor) and name in self.arg_constraints)
        ]

    def _parameter_names(self) -> list[str]:
        """Those that can be checked, and were given rather than derived from others."""
        return [
            name
            for name, constraint in self.arg_constraints.items()
            if not is_dependent(constraint)
            and (
                name in vars(self)
                or not isinstance(getattr(type(self), name, None), derived | lazy_property)
            )
        ]

    def _validate(self, name: str, value: Any, constraint: Constraint) -> None:
        demand = f"The {name} of {type(self).__name__} must be in {constraint}, and not NaN"
        require(constraint.check(as_tensor(value)), demand)

    def _validate_sample(self, value: Tensor) -> None:
        """Raise a ValueError unless ``value`` has a shape that fits, and lies in the support."""
        shape, wanted = value.shape, self._batch_shape + self._event_shape
        has_event = shape[len(shape) - len(self._event_shape) :] == self._event_shape
        sizes = zip(shape[::-1], wanted[::-1], strict=False)
        if not has_event or any(m != n and 1 not in (m, n) for m, n in sizes):
            raise ValueError(
                f"A value of shape {tuple(shape)} does not fit a {type(self).__name__} with "
                f"batches of {tuple(self._batch_shape)} and events of {tuple(self._event_shape)}."
            )
        if (support := self.support) is not None and not is_dependent(support):
            self._validate("value", value, support)

    def _value(self, value: Any, like: Tensor | None = None) -> Tensor:
        """``value`` as a checked Tensor. Numbers and integers take the dtype of ``like``."""
        has_floats = isinstance(value, Tensor | np.ndarray) and value.dtype.kind == "f"
        x = as_tensor(value, None if has_floats or like is None else like.dtype)
        if self._validate_args:
            self._validate_sample(x)
        return x

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        if not hasattr(sample_shape, "__iter__"):
            raise TypeError(f"A sample shape is a tuple, such as ({sample_shape},).")
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _for_batch(self, values: Tensor, expand: bool) -> Tensor:
        """A list of events, with the batch's dimensions after the first: of size 1, or in full."""
        lined_up = values.reshape(len(values), *[1] * len(self._batch_shape), *self._event_shape)
        return lined_up.expand(self._extended_shape((len(values),))) if expand else lined_up

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        """An empty instance, for a subclass's own ``expand`` to fill."""
        return object.__new__(type(self)) if _instance is None else _instance

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}.")
