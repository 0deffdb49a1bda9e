"""``Module``: a function with parameters, which it finds among its own attributes."""

from __future__ import annotations

import reprlib
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from threading import get_ident
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

import numpy as np

from tinygrad_mlp.core.modes import current_scope, no_grad
from tinygrad_mlp.core.node import Handle
from tinygrad_mlp.core.passes import clear_gradients
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.construction import check_device
from tinygrad_mlp.nn.arguments import suggestion
from tinygrad_mlp.nn.loading import IncompatibleKeys, load_into
from tinygrad_mlp.nn.parameter import Parameter
from tinygrad_mlp.nn.turns import turns
from tinygrad_mlp.support import tree

if TYPE_CHECKING:
    from tinygrad_mlp.stubs.calls import HasForward, P, R

stand_ins: ContextVar[frozenset[int]] = ContextVar("stand_ins", default=frozenset())
"""The ids of the plain tensors that ``functional_call`` has put in the places of parameters."""

ITEMS = "_items"
"""The attribute in which a container keeps its contents. It is left out of their names."""


class Module:
    """The base of all layers and networks. Set attributes in ``__init__``; define ``forward``.

    Parameters and submodules may be attributes, or sit in lists, tuples and dicts that are.
    """

    # Class-level defaults keep instances small, and make ``super().__init__()`` optional.
    training: bool = True
    _persistent: Mapping[str, bool] = {}  # the buffers, by name
    _pre_hooks: dict[int, Callable[..., Any]] | None = None
    _hooks: dict[int, Callable[..., Any]] | None = None
    #: The attributes that ``repr`` shows.
    _shown: ClassVar[tuple[str, ...]] = ()
    #: ``to`` converts the module's own buffers to no dtype narrower than this.
    _narrowest_buffer: ClassVar[str] = "float16"

    if TYPE_CHECKING:
        forward: Callable[..., Any]
    else:

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            """What the module computes. Call the module itself, so that hooks run."""
            raise NotImplementedError(f"{type(self).__name__} needs a forward() method.")

    @overload
    def __call__(self: HasForward[P, R], *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run ``forward`` and the hooks round it."""
        token = current_scope.set((self, current_scope.get()))
        turns.calls.append(call := (get_ident(), id(self)))
        try:
            if turns.holders:
                turns.wait_for_holders()
            if self._pre_hooks:
                for hook in list(self._pre_hooks.values()):
                    if (changed := hook(self, args)) is not None:
                        args = changed if isinstance(changed, tuple) else (changed,)
            if len(args) == 1 and not kwargs:  # a plain call is much quicker than an unpacked one
                output = self.forward(args[0])
            else:
                output = self.forward(*args, **kwargs)
            if self._hooks:
                for hook in list(self._hooks.values()):
                    if (changed := hook(self, args, output)) is not None:
                        output = changed
            return output
        finally:
            turns.calls.remove(call)
            current_scope.reset(token)

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> Handle:
        """Call ``hook(module, args)`` before ``forward``. What it returns replaces the args."""
        return Handle(vars(self).setdefault("_pre_hooks", {}), hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> Handle:
        """Call ``hook(module, args, output)`` after ``forward``. It may return a new output."""
        return Handle(vars(self).setdefault("_hooks", {}), hook)

    # Adding things

    def __setattr__(self, name: str, value: Any) -> None:
        """See that a parameter or buffer does not drop out of the module unnoticed."""
        if value is not None and not isinstance(value, Parameter | Module):
            if isinstance(vars(self).get(name), Parameter):
                raise TypeError(
                    f"{name!r} is a parameter, and a {type(value).__name__} in its place would "
                    f"not be trained. Wrap it in nn.Parameter, or write to {name}.data."
                )
            if name in self._persistent:
                value = as_tensor(value)
        object.__setattr__(self, name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Keep a tensor that is not learnt. A persistent one is part of ``state_dict()``."""
        self._register(name, None if tensor is None else as_tensor(tensor), Tensor)
        self._persistent = {**self._persistent, name: persistent}

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """The same as setting the attribute ``name``."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """The same as setting the attribute ``name``."""
        self._register(name, module, Module)

    def _register(self, name: str, value: Any, kind: type) -> None:
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name!r} must be a {kind.__name__}, not {type(value).__name__}.")
        if not name or "." in name or getattr(type(self), name, None) is not None:
            raise KeyError(f"The name {name!r} is empty, has a dot, or is taken by a method.")
        setattr(self, name, value)

    # Finding things

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        """The tensors, or the modules, that this module holds itself, by name."""
        found: list[tuple[str, Any]] = []
        for name, value in list(vars(self).items()):
            if isinstance(value, kind):
                found.append((name, value))
            elif isinstance(value, tree.CONTAINERS) and name not in ("_hooks", "_pre_hooks"):
                found += members_of(value, "" if name == ITEMS else name, kind)
        return found

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly inside this one, with their names."""
        return _unique(self._members(Module))

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all those inside it, with their dotted names."""
        seen: set[int] = set()
        stack: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while stack:
            name, module, above = stack.pop()
            if id(module) in (seen if remove_duplicate else above):  # it may refer to its parent
                continue
            seen.add(id(module))
            yield name, module
            for key, member in reversed(module._members(Module)):
                stack.append((dotted(name, key), member, (*above, id(module))))

    def _own_parameters(self) -> list[tuple[str, Tensor]]:
        swapped, tensors = stand_ins.get(), self._members(Tensor)
        return [(k, v) for k, v in tensors if isinstance(v, Parameter) or id(v) in swapped]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(k, v) for k in self._persistent if isinstance(v := vars(self).get(k), Tensor)]

    def _gather(
        self, own: Callable[[Module], Any], prefix: str, recurse: bool, unique: bool
    ) -> Iterator[tuple[str, Tensor]]:
        modules = self.named_modules(prefix=prefix, remove_duplicate=unique)
        found = (
            (dotted(path, name), tensor)
            for path, module in (modules if recurse else [(prefix, self)])
            for name, tensor in own(module)
        )
        return _unique(found) if unique else found

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The parameters with their dotted names. A shared one comes once."""
        return self._gather(Module._own_parameters, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names. A shared one comes once."""
        return self._gather(Module._own_buffers, prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """The modules directly inside this one."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all those inside it."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Tensor]:
        """The parameters, to hand to an optimiser. A shared one comes once."""
        return (tensor for _, tensor in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The tensors that are kept but not learnt, such as running statistics."""
        return (tensor for _, tensor in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module with the dotted name ``target``."""
        return _look_up(self.named_modules(remove_duplicate=False), target, "submodule")

    def get_parameter(self, target: str) -> Tensor:
        """The parameter with the dotted name ``target``."""
        return _look_up(self.named_parameters(remove_duplicate=False), target, "parameter")

    def get_buffer(self, target: str) -> Tensor:
        """The buffer with the dotted name ``target``."""
        return _look_up(self.named_buffers(remove_duplicate=False), target, "buffer")

    # Changing everything inside

    def apply(self, fn: Callable[[Any], object]) -> Self:
        """Call ``fn`` on every module once, each after the modules inside it."""
        open_modules: list[tuple[str, Module]] = []
        for name, module in list(self.named_modules(prefix="self")):
            while open_modules and not name.startswith(open_modules[-1][0] + "."):
                fn(open_modules.pop()[1])
            open_modules.append((name, module))
        for _, module in reversed(open_modules):
            fn(module)
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch statistics on, or off with ``mode=False``."""
        if not isinstance(mode, bool):
            raise ValueError("train() takes True or False. To fit a model to data, use tg.fit.")
        self.training = mode
        above = _switching.get() | {id(self)}
        token = _switching.set(above)
        try:
            for child in self.children():  # a child may override train()
                if id(child) not in above:
                    child.train(mode)
        finally:
            _switching.reset(token)
        return self

    def eval(self) -> Self:
        """Switch dropout off, and normalise with the running statistics."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the parameters with False, or thaw them."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients of the parameters."""
        clear_gradients(self.parameters(), set_to_none)

    def to(self, *args: Any, device: Any = None, dtype: Any = None) -> Self:
        """Convert floating parameters and buffers to a dtype, in place. The device is "cpu"."""
        for arg in args:
            if isinstance(arg, str) and arg.partition(":")[0] in ("cpu", "cuda", "mps", "xpu"):
                device = arg
            else:
                dtype = arg.dtype if isinstance(arg, Tensor) else arg
        check_device(device)
        if dtype is None:
            return self
        if np.dtype(dtype).kind != "f":
            raise TypeError(f"A module's parameters must be floats, not {np.dtype(dtype)}.")
        with no_grad():
            buffers = [
                (buffer, np.promote_types(dtype, module._narrowest_buffer))
                for module in self.modules()
                for _, buffer in module._own_buffers()
            ]
            for tensor, wanted in [*[(p, dtype) for p in self.parameters()], *buffers]:
                if tensor.dtype.kind == "f" and tensor.dtype != wanted:
                    tensor.data = tensor.astype(wanted)
                    tensor.grad = tensor.grad  # the setter converts it
        return self

    def cpu(self) -> Self:
        """The module itself: it is always on the CPU."""
        return self

    def double(self) -> Self:
        """Convert to float64, in place."""
        return self.to(np.float64)

    def float(self) -> Self:
        """Convert to float32, in place."""
        return self.to(np.float32)

    # Saving and showing

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Tensor]:
        """Parameters and persistent buffers by name. They share the module's memory."""

        def own(module: Module) -> list[tuple[str, Tensor]]:
            kept = [(k, v) for k, v in module._own_buffers() if module._persistent[k]]
            return module._own_parameters() + kept

        found = self._gather(own, "", recurse=True, unique=False)
        return {prefix + name: tensor if keep_vars else tensor.detach() for name, tensor in found}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy values in. If anything does not fit, say all that is wrong and change nothing."""
        return load_into(self.state_dict(keep_vars=True), state_dict, strict, type(self).__name__)

    def extra_repr(self) -> str:
        """The settings that ``repr`` shows between the brackets."""
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        settings = self.extra_repr()
        lines = [f"({name}): {m!r}" for name, m in self._members(Module)]
        if lines:
            body = "\n".join([settings, *lines] if settings else lines)
            settings = f"\n{textwrap.indent(body, '  ')}\n"
        return f"{type(self).__name__}({settings})"


_switching: ContextVar[frozenset[int]] = ContextVar("switching", default=frozenset())
"""The modules whose ``train`` is running, so that a child that refers to its parent ends."""


def dotted(prefix: str, name: object) -> str:
    """``prefix.name``, or just the name."""
    return f"{prefix}.{name}" if prefix else str(name)


def members_of(container: Any, name: str, kind: type) -> list[tuple[str, Any]]:
    """The instances of ``kind`` in a list, tuple or dict, at any depth, by dotted name."""
    held = set(map(type, container.values() if isinstance(container, dict) else container))
    if not any(issubclass(each, (kind, *tree.CONTAINERS)) for each in held):
        return []  # as for sizes, or a long log of numbers
    parts = tree.walk(container, (name,) if name else ())
    return [(".".join(map(str, path)), x) for path, x in parts if isinstance(x, kind)]


def _unique(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


def _look_up(pairs: Iterator[tuple[str, Any]], target: str, kind: str) -> Any:
    found = dict(pairs)
    if target not in found:
        raise AttributeError(f"There is no {kind} {target!r}.{suggestion(target, found)}")
    return found[target]
