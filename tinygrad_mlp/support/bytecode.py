"""Following a number through the bytecode of one function."""

from __future__ import annotations

import dis
import re
from collections.abc import Sequence
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any, NamedTuple

from tinygrad_mlp.support.callsite import Position

Path = tuple[str, ...]
"""A variable (or "" for another value), and the attributes and quoted keys that lead on from it."""

#: What these give of a number does not vary smoothly with it, or leaves the graph on purpose.
_is_flat = re.compile(
    r"len|int|bool|str|repr|type|range|round|floor|ceil|trunc|sign|any|all|shape|size|ndim|dim|numel"
    r"|dtype|device|long|item|detach|data|searchsorted|(is|arg).*|.*(_like|_zeros|_ones|nonzero)"
).fullmatch
_FILLING = re.compile(r"append(left)?|extend|insert|fill|put|update|setdefault")
_EMPTYING = ("get", "items", "pop", "values")
_SHARING, _SETTING = ("as_tensor", "asarray", "from_numpy"), ("register_buffer", "setattr")
_VARIABLE = re.compile(r"(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF)")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_BUILDING = ("BUILD_LIST", "BUILD_TUPLE", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "MAKE_FUNCTION")
_COMBINING = ("BINARY_OP", "SET_FUNCTION_ATTRIBUTE", "LIST_TO_TUPLE", "CALL_INTRINSIC_1")
_ADDING = ("LIST_APPEND", "LIST_EXTEND", "MAP_ADD", "DICT_MERGE", "DICT_UPDATE")
_PASSING = ("UNARY_NEGATIVE", "GET_ITER", "FOR_ITER", "UNPACK_SEQUENCE", "YIELD_VALUE")
_IDLE = ("POP_", "JUMP_", "END_", "LOAD_", "STORE_", "PUSH_", "NO", "KW_", "PRECALL", "EXTENDED")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOES = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


class _Slot(NamedTuple):
    """A value on the interpreter's stack: where it came from, and whether it holds the number."""

    path: Path = ("",)
    carries: bool = False
    #: Whether it does so only by its name, which a method of something else may have too.
    is_namesake: bool = False


class Surroundings:
    """What a flow knows of the rest of the program. As it stands, nothing."""

    def callees(self, code: CodeType, path: Path) -> Sequence[CodeType]:
        """The functions that a call of ``path`` in ``code`` may run."""
        return ()

    def flow(self, code: CodeType, given: frozenset[Path]) -> Flow:
        """Where the number goes in a function that is given it."""
        return Flow(code, self).run(given)

    def holds(self, code: CodeType, path: Path) -> bool:
        """Whether other code has left the number in this place."""
        return False

    def gives(self, code: CodeType, path: Path) -> bool:
        """Whether ``path`` is a function that returns the number without being given it."""
        return False


class Flow:
    """Where a number goes within one function.

    It may come from the instruction at ``source``: by itself, or out of the ``inner`` flow.
    """

    def __init__(
        self, code: CodeType, around: Surroundings, source: int = -1, inner: Flow | None = None
    ) -> None:
        self.code, self._around, self._source, self._inner = code, around, source, inner
        #: The instructions that compute with it.
        self.uses: set[Position] = set()
        self.is_returned = False
        #: The places that it is assigned to, and the containers that it is put into.
        self.assigned: set[Path] = set()
        self.filled: set[Path] = set()
        self._aliases: set[tuple[Path, Path]] = set()

    def run(self, given: frozenset[Path] = frozenset()) -> Flow:
        """Take every branch, with the number in the places ``given`` at first."""
        steps = list(dis.get_instructions(self.code))
        at = {step.offset: i for i, step in enumerate(steps)}
        ends = [*[step.offset for step in steps[1:]], len(self.code.co_code)]
        handlers = dis.Bytecode(self.code).exception_entries  # type: ignore[attr-defined]
        seen: dict[int, set[Any]] = {}
        pending = [(0, [_Slot()], set(given))]  # a generator starts by taking a value off
        while pending:
            i, stack, held = pending.pop()
            state = held | {depth for depth, slot in enumerate(stack) if slot.carries}
            if i == len(steps) or (i in seen and state <= seen[i]):
                continue
            seen[i], step = state | seen.get(i, set()), steps[i]
            if step.opname in ("RETURN_VALUE", "YIELD_VALUE"):
                self.is_returned |= stack[-1].carries
            for handler in [x for x in handlers if x.start <= step.offset < x.end]:
                kept = stack[: 1 + handler.depth] + [_Slot()] * (1 + handler.lasti)
                pending.append((at[handler.target], kept, held))
            # Where a call has several instructions, a frame may point at any of them.
            first = i - (steps[i - 1].opname == "PRECALL")
            span = range(steps[first].offset, ends[i], 2)
            has_names = step.opname == "CALL_KW" or steps[first - 1].opname == "KW_NAMES"
            keywords = self.code.co_consts[steps[first - 1].arg or 0] if has_names else ()
            ways = [] if step.opname in _ENDS + _GOES else [(i + 1, False)]
            ways += [(at[step.argval], True)] if step.opcode in dis.hasjrel else []
            for following, jumps in ways:
                after, holding = list(stack), set(held)
                if self._do(step, jumps, after, holding, self._source in span, keywords):
                    self.uses.update((self.code, offset) for offset in span)
                pending.append((following, after, holding))
        return self

    def _do(
        self,
        step: dis.Instruction,
        jumps: bool,
        stack: list[_Slot],
        held: set[Path],
        is_source: bool,
        keywords: tuple[str, ...],
    ) -> bool:
        """Change ``stack`` and ``held`` as the step does. Say if it computes with the number."""
        name, arg = step.opname, step.arg or 0
        effect = 0 if name == "PRECALL" else dis.stack_effect(step.opcode, step.arg, jump=jumps)
        depth = max(1, len(stack) + (-arg - 1 if name == "CALL" else effect))
        operands, top = stack[depth - 1 :], stack[-1]
        is_used = any(slot.carries for slot in operands)
        comes_out = is_source and self._inner is not None and self._inner.is_returned
        if actions := _VARIABLE.findall(name):
            stack += [_Slot()] * (name == "LOAD_GLOBAL" and arg & 1)  # which makes room for a call
            variables = step.argval if len(actions) > 1 else [step.argval]
            for action, variable in zip(actions, variables, strict=True):
                if action == "LOAD":
                    stack.append(self._load((variable,), held))
                else:
                    self._assign((variable,), stack.pop(), held)
        elif name == "LOAD_CONST" and isinstance(step.argval, str):
            stack.append(_Slot((repr(step.argval),)))
        elif name == "LOAD_CONST" and isinstance(step.argval, CodeType):
            stack.append(_Slot(carries=self._around.gives(self.code, (step.argval.co_qualname,))))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            is_part = comes_out or (top.carries and not _is_flat(step.argval))
            is_part |= step.argval in _EMPTYING and _has_item(held, top.path)
            stack[-1] = self._load((*top.path, step.argval), held, is_part)
        elif name == "LOAD_SUPER_ATTR":
            stack[-3:] = [self._load(("", step.argval), held)]
        elif name == "STORE_ATTR":
            self._assign((*top.path, step.argval), stack[-2], held)
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            value, container, key, *_ = operands[1:]
            if value.carries or (is_source and self._inner is None):
                self._fill(_item(container, key), held)
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]":
            path = _item(*operands[:2])
            is_any = path == operands[0].path and _has_item(held, path)
            stack[depth - 1] = self._load(path, held, comes_out or operands[0].carries or is_any)
        elif name in _CALLS:
            arguments = operands[2 : -1 if name == "CALL_KW" else None]
            named = None if name == "CALL_FUNCTION_EX" else keywords
            stack[depth - 1] = self._call(operands[:2], arguments, named, is_source, held)
        elif name in _ADDING:
            stack[depth - arg] = _Slot(carries=top.carries or stack[depth - arg].carries)
        elif name == "COPY":
            stack.append(stack[-arg])
        elif name == "SWAP":
            stack[-1], stack[-arg] = stack[-arg], top
        elif name in _BUILDING + _COMBINING:
            stack[depth - 1 :] = [_Slot(carries=is_used or comes_out)]
        elif name in _PASSING:
            stack[-1:] = [_Slot(carries=top.carries or comes_out)] * (1 + max(effect, 0))
        elif not name.startswith(_IDLE):
            stack[depth - 1 :] = [_Slot()]
        stack[:] = stack[:depth] + [_Slot()] * (depth - len(stack))
        return is_used and name in ("BINARY_OP", "STORE_SUBSCR", "STORE_SLICE", *_CALLS)

    def _load(self, path: Path, held: set[Path], is_part: bool = False) -> _Slot:
        is_local = path[-1] in self.code.co_varnames and len(path) == 1
        carries = is_part or path in held or (not is_local and self._around.gives(self.code, path))
        is_namesake = not carries and self._around.holds(self.code, path)
        return _Slot(path, carries or is_namesake, is_namesake)

    def _assign(self, path: Path, value: _Slot, held: set[Path]) -> None:
        parts = _moved(held, value.path, path) | ({path} if value.carries else set())
        held -= _moved(held, path, path)
        held |= parts if path[0] else set()
        self.assigned |= parts
        if value.path[0]:
            self._aliases |= {(path, value.path), (value.path, path)}

    def _fill(self, path: Path, held: set[Path]) -> None:
        places = {path}.union(*[_moved({path}, *pair) for pair in self._aliases])
        self.filled |= places
        held |= {place for place in places if place[0]}

    def _call(
        self,
        head: list[_Slot],
        args: list[_Slot],
        keywords: tuple[str, ...] | None,
        is_source: bool,
        held: set[Path],
    ) -> _Slot:
        """The result of a call. For ``f(*args)`` there are no keywords."""
        path = max(slot.path for slot in head)  # the other is blank
        is_given = any(x.carries for x in args)
        carries = any(x.carries and not x.is_namesake for x in head)
        if is_given and path[1:] and _FILLING.fullmatch(path[-1]):
            self._fill(path[:-1], held)
        if path[-1] in _SETTING and args[1:] and is_key(args[-2].path[0]):
            self._assign(("", args[-2].path[0][1:-1]), args[-1], held)
        is_reached = is_given or any(_moved(held, x.path, ()) for x in args)
        inner, flows = self._inner if is_source else None, []
        for code in self._around.callees(self.code, path) if is_reached else ():
            if (bound := _bound(code, args, keywords)) is not None:
                given: set[Path] = {(name,) for name, x in bound if x.carries}
                given = given.union(*[_moved(held, x.path, (name,)) for name, x in bound])
                flows.append(self._around.flow(code, frozenset(given)))
        for flow in [*flows, inner] if inner else flows:
            carries |= flow.is_returned
            for name, x in _bound(flow.code, args, keywords) or ():
                for place in _moved(flow.filled, (name,), x.path):
                    self._fill(place, held)
        if not flows:  # a library computes with it
            carries |= is_given or (is_source and inner is None)
            carries &= path != ("float",) and not _is_flat(path[-1])
        return _Slot(args[0].path if args and path[-1] in _SHARING else ("",), carries)


def _bound(
    code: CodeType, args: list[_Slot], keywords: tuple[str, ...] | None
) -> list[tuple[str, _Slot]] | None:
    """The parameter that takes each argument, if the function takes such arguments."""
    count = code.co_argcount + code.co_kwonlyargcount
    names, rest = [*code.co_varnames[: code.co_argcount]], iter(code.co_varnames[count:])
    others, options = (code.co_flags & f and next(rest) for f in (CO_VARARGS, CO_VARKEYWORDS))
    if names[:1] in (["self"], ["cls"]) and not (args and args[0].path == (names[0],)):
        del names[0]
    if keywords is None:
        every = [*names, *code.co_varnames[code.co_argcount : count], others, options]
        return [(name, x) for name in every if name for x in args]
    takers = (names + [others] * len(args))[: len(args) - len(keywords)]
    takers += [name if name in code.co_varnames[:count] else options for name in keywords]
    return list(zip(map(str, takers), args, strict=True)) if all(takers) else None


def _moved(paths: set[Path], old: Path, new: Path) -> set[Path]:
    """Those of ``paths`` that lead through ``old``, as they lead through ``new``."""
    return {new + path[len(old) :] for path in paths if path[: len(old)] == old and len(path) < 8}


def _item(container: _Slot, key: _Slot) -> Path:
    """The items of a dict are told apart by their names. Those of an array count as the whole."""
    return container.path + key.path[:1] if is_key(key.path[0]) else container.path


def _has_item(held: set[Path], container: Path) -> bool:
    return any(rest and is_key(rest[0]) for rest in _moved(held, container, ()))


def is_key(part: str) -> bool:
    """Whether a part of a path is a quoted key, and not a name."""
    return part.startswith(("'", '"'))
