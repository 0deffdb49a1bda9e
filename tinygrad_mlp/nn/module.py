"""``Module``: a function with parameters, which it finds among its own attributes."""

from __future__ import annotations

import builtins
import reprlib
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from inspect import getattr_static
from threading import get_ident
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

import numpy as np

from tinygrad_mlp.core.modes import current_scope, no_grad
from tinygrad_mlp.core.passes import clear_gradients
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.construction import check_device
from tinygrad_mlp.nn.hooks import Hookable, call_with_hooks
from tinygrad_mlp.nn.loading import Stateful
from tinygrad_mlp.nn.members import dotted, look_up, member_dict, members_of, slot_of, unique
from tinygrad_mlp.nn.parameter import Buffer, Parameter
from tinygrad_mlp.nn.turns import turns
from tinygrad_mlp.support import tree
from tinygrad_mlp.support.locks import load

if TYPE_CHECKING:
    from tinygrad_mlp.stubs.calls import HasForward, P, R

stand_ins: ContextVar[frozenset[int]] = ContextVar("stand_ins", default=frozenset())
"""The ids of the plain tensors that ``functional_call`` has put in the places of parameters."""

ITEMS = "_items"
"""The attribute in which a container keeps its contents. It is left out of their names."""

_scope, _enter = current_scope.get, current_scope.set
_HOOK_NAMES = {name for name in vars(Hookable) if name.endswith("_hooks")}
_DEVICES = ("cpu", "cuda", "mps", "xpu", "meta")


class Module(Stateful):
    """The base of all layers and networks. Set attributes in ``__init__``; define ``forward``.

    Parameters and submodules may be attributes, or sit in lists, tuples and dicts that are.
    """

    # Class-level defaults keep instances small, and make ``super().__init__()`` optional.
    training: bool = True
    _buffer_is_saved: Mapping[str, bool] = {}  # the buffers, by name
    _declared: frozenset[str] = frozenset()  # the parameters that are plain tensors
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
        outer, calls, call = _scope(), turns.calls, (get_ident(), id(self))
        try:  # Ctrl-C may come as any call returns
            calls.append(call)
            _enter((self, outer))
            if turns.holders:
                turns.wait_for_holders()
            if (
                self._forward_hooks
                or self._forward_pre_hooks
                or self._backward_hooks
                or self._backward_pre_hooks
            ):
                return call_with_hooks(self, args, kwargs)
            if len(args) == 1 and not kwargs:  # a plain call is much quicker than an unpacked one
                return self.forward(args[0])
            return self.forward(*args, **kwargs)
        finally:
            try:
                calls.remove(call)
            finally:
                _enter(outer)

    def compile(self, **options: Any) -> None:
        """Run ``forward`` as native code from now on. ``options`` are those of ``tg.compile``."""
        compiled = load("tinygrad_mlp").compile(type(self).forward, **options)
        vars(self)["forward"] = MethodType(compiled, self)

    # Adding things

    def __setattr__(self, name: str, value: Any) -> None:
        """See that a parameter or buffer does not drop out of the module unnoticed."""
        if value is not None and not isinstance(value, Parameter | Module):
            if isinstance(vars(self).get(name), Parameter):
                raise TypeError(
                    f"{name!r} is a parameter, and a {type(value).__name__} in its place would "
                    f"not be trained. Wrap it in nn.Parameter, or write to {name}.data."
                )
            if name in self._buffer_is_saved:
                value = as_tensor(value)
            elif isinstance(value, Buffer):
                self._buffer_is_saved = {**self._buffer_is_saved, name: value.persistent}
        elif name == "parameters" and isinstance(value, Module):  # a child, but the method stays
            vars(self).pop(name, None)
            vars(self).setdefault(ITEMS, {})[name] = value
            return
        elif value is not None and _is_read_only(getattr(type(self), name, None)):
            vars(self)[name] = value  # a member, which the property hides from all but the dicts
            return
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._forget_member(name)

    def _forget_member(self, name: str) -> None:
        if name in self._buffer_is_saved:
            self._buffer_is_saved = {
                key: kept for key, kept in self._buffer_is_saved.items() if key != name
            }
        if name in self._declared:
            self._declared -= {name}

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Keep a tensor that is not learnt. A persistent one is part of ``state_dict()``."""
        self._register_member(name, None if tensor is None else as_tensor(tensor), Tensor)
        self._buffer_is_saved = {**self._buffer_is_saved, name: persistent}

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """The same as setting the attribute ``name``."""
        self._register_member(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """The same as setting the attribute ``name``."""
        self._register_member(name, module, Module)

    register_module = add_module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put ``module`` at the dotted name ``target``. With ``strict``, one must be there."""
        if not isinstance(module, Module):
            raise TypeError(f"{target!r} must be a Module, not {type(module).__name__}.")
        for path, parent in self.named_modules(remove_duplicate=False):
            for name in parent._modules:
                if dotted(path, name) == target:
                    parent._modules[name] = module
                    return
        path, _, name = target.rpartition(".")
        if strict or hasattr(self.get_submodule(path), name):
            raise AttributeError(f"There is no submodule {target!r} to replace.")
        self.get_submodule(path).add_module(name, module)

    def _register_member(self, name: str, value: Any, kind: builtins.type) -> None:
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name!r} must be a {kind.__name__}, not {type(value).__name__}.")
        if not name or "." in name or getattr_static(type(self), name, None) is not None:
            raise KeyError(f"The name {name!r} is empty, has a dot, or is taken by a method.")
        setattr(self, name, value)

    # PyTorch keeps a module's members in three dicts, which much code reads and writes.

    _parameters = member_dict("parameters")
    _buffers = member_dict("buffers")
    _modules = member_dict("modules")

    def _members_called(self, kind: str) -> dict[str, Any]:
        if kind == "buffers":
            return {name: vars(self).get(name) for name in self._buffer_is_saved}
        return dict(self._own_parameters() if kind == "parameters" else self._members(Module))

    def _attributes_for(self, name: str, kind: str | None) -> dict[str, Any]:
        """The dict in which the member ``name`` is, or in which a new one of that kind belongs."""
        return vars(self)

    def _put_member(self, kind: str, name: str, member: Any) -> None:
        holder, key = slot_of(self._attributes_for(name, kind), name)
        holder[key] = member
        if kind == "buffers":
            self._buffer_is_saved = {
                **self._buffer_is_saved,
                name: self._buffer_is_saved.get(name, True),
            }
        else:
            self._forget_member(name)
        if kind == "parameters" and not isinstance(member, Parameter | None):
            self._declared |= {name}

    def _take_out(self, name: str) -> None:
        holder, key = slot_of(self._attributes_for(name, None), name)
        del holder[key]
        self._forget_member(name)

    # Finding things

    def _members(self, kind: builtins.type) -> list[tuple[str, Any]]:
        """The tensors, or the modules, that this module holds itself, by name."""
        found: list[tuple[str, Any]] = []
        for name, value in list(vars(self).items()):
            if isinstance(value, kind):
                found.append((name, value))
            elif isinstance(value, tree.CONTAINERS) and name not in _HOOK_NAMES:
                found += members_of(value, "" if name == ITEMS else name, kind)
        return found

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly inside this one, with their names."""
        return unique(self._members(Module))

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all those inside it but not in ``memo``, with their dotted names."""
        seen = set(map(id, memo or ()))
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
        swapped = stand_ins.get()
        return [
            (name, x)
            for name, x in self._members(Tensor)
            if isinstance(x, Parameter) or id(x) in swapped or name in self._declared
        ]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(k, v) for k in self._buffer_is_saved if isinstance(v := vars(self).get(k), Tensor)]

    def _gather_tensors(
        self, own: Callable[[Module], Any], prefix: str, recurse: bool, once: bool
    ) -> Iterator[tuple[str, Tensor]]:
        modules = self.named_modules(prefix=prefix, remove_duplicate=once)
        found = (
            (dotted(path, name), tensor)
            for path, module in (modules if recurse else [(prefix, self)])
            for name, tensor in own(module)
        )
        return unique(found) if once else found

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The parameters with their dotted names. A shared one comes once."""
        return self._gather_tensors(Module._own_parameters, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers with their dotted names. A shared one comes once."""
        return self._gather_tensors(Module._own_buffers, prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """The modules directly inside this one."""
        return (module for _, module in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        """This module and all those inside it."""
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def parameters(self, recurse: bool = True) -> Iterator[Tensor]:
        """The parameters, to hand to an optimiser. A shared one comes once."""
        return (tensor for _, tensor in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The tensors that are kept but not learnt, such as running statistics."""
        return (tensor for _, tensor in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module with the dotted name ``target``."""
        return look_up(self.named_modules(remove_duplicate=False), target, "submodule")

    def get_parameter(self, target: str) -> Tensor:
        """The parameter with the dotted name ``target``."""
        return look_up(self.named_parameters(remove_duplicate=False), target, "parameter")

    def get_buffer(self, target: str) -> Tensor:
        """The buffer with the dotted name ``target``."""
        return look_up(self.named_buffers(remove_duplicate=False), target, "buffer")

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

    def _on_children(self, action: Callable[[Module], object]) -> None:
        """Recurse through a method that a child may override."""
        above = _visiting.get() | {id(self)}
        token = _visiting.set(above)
        try:
            for child in self.children():
                if id(child) not in above:
                    action(child)
        finally:
            _visiting.reset(token)

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch statistics on, or off with ``mode=False``."""
        if not isinstance(mode, bool):
            raise ValueError("train() takes True or False. To fit a model to data, use tg.fit.")
        self.training = mode
        self._on_children(lambda child: child.train(mode))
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Give each parameter and buffer the values of ``fn`` of it, and keep the objects."""
        if recurse:
            self._on_children(lambda child: child._apply(fn))
        with no_grad():
            for name, tensor in self._own_parameters() + self._own_buffers():
                new = fn(tensor)
                if name in self._buffer_is_saved and new.dtype.kind == "f" and new is not tensor:
                    wanted = np.promote_types(new.dtype, self._narrowest_buffer)
                    new = new if wanted == new.dtype else tensor.astype(wanted)
                if new is not tensor:
                    tensor.data = new
                    tensor.grad = tensor.grad  # the setter converts it
        return self

    def to(
        self,
        *args: Any,
        device: Any = None,
        dtype: Any = None,
        non_blocking: bool = False,
        memory_format: Any = None,
    ) -> Self:
        """Convert floating parameters and buffers to a dtype, in place. The device is "cpu"."""
        for arg in args:
            is_device = isinstance(arg, str) and arg.partition(":")[0] in _DEVICES
            if is_device or type(arg) is int:
                device = arg
            elif arg is not None and not isinstance(arg, bool):
                dtype = arg.dtype if isinstance(arg, Tensor) else arg
        check_device(device)
        if dtype is None:
            return self
        if np.dtype(dtype).kind != "f":
            raise TypeError(f"A module's parameters must be floats, not {np.dtype(dtype)}.")
        return self._apply(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """The module itself, whose tensors have their memory already."""
        return self.to(device=device)

    def cuda(self, device: Any = None) -> Self:
        """Raise, as there is only the CPU."""
        return self.to("cuda")

    def cpu(self) -> Self:
        """The module itself: it is always on the CPU."""
        return self

    def double(self) -> Self:
        """Convert to float64, in place."""
        return self.to(np.float64)

    def float(self) -> Self:
        """Convert to float32, in place."""
        return self.to(np.float32)

    def half(self) -> Self:
        """Convert to float16, in place."""
        return self.to(np.float16)

    def type(self, dst_type: Any) -> Self:
        """Convert to a dtype, or to that of a class such as ``tg.DoubleTensor``."""
        return self.to(as_tensor(0.0).type(dst_type))

    # Showing

    def _get_name(self) -> str:
        return type(self).__name__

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
        return f"{self._get_name()}({settings})"


def _is_read_only(attribute: Any) -> bool:
    return isinstance(attribute, property) and attribute.fset is None


_visiting: ContextVar[frozenset[int]] = ContextVar("visiting", default=frozenset())
"""The modules whose children are being visited, so that a child that refers to its parent ends."""
