"""Following a number through the user's bytecode, to the instructions that compute with it.

It is followed through variables, attributes, containers, arithmetic, NumPy and ``math``, into
global functions, and out to callers. Wherever the way is unclear it is let go, so a use may be
missed, but none is made up.
"""

from __future__ import annotations

import builtins
import dis
import re
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tinygrad_mlp.support.callsite import Position, is_ours

Path = tuple[str, ...]
"""A variable, and the attributes and string keys that lead on from it."""

_LIBRARIES = ("builtins", "math", "numpy", "scipy", "statistics", "tinygrad_mlp")
#: What these give of a number does not vary smoothly with it, or leaves the graph on purpose.
_FLAT = re.compile(
    r"len|int|bool|str|repr|type|range|round|floor|ceil|trunc|sign|any|all|shape|size|ndim|dim|numel"
    r"|dtype|device|long|item|detach|data|searchsorted|(is|arg).*|.*(_like|_zeros|_ones|nonzero)"
)
_VARIABLE = re.compile(r"(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF)")
_COMBINING = ("BINARY_OP", "BUILD_LIST", "BUILD_TUPLE", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_PASSING = ("UNARY_NEGATIVE", "GET_ITER", "FOR_ITER", "UNPACK_SEQUENCE", "YIELD_VALUE")
_IDLE = ("POP_", "JUMP_", "END_", "LOAD_", "STORE_", "PUSH_", "NO", "KW_", "PRECALL", "EXTENDED")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOES = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


class _Slot(NamedTuple):
    """A value on the interpreter's stack: where it came from, and whether it holds the number."""

    path: Path = ()
    carries: bool = False


def uses_of_result(frame: FrameType | None) -> tuple[set[Position], bool]:
    """The instructions that go on to compute with what ``frame`` is making or storing now.

    Then whether it also goes out of sight, so that there may be others.
    """
    uses: set[Position] = set()
    escapes = False
    while frame is not None:
        if not is_ours[frame.f_code.co_filename]:
            flow = _flow(frame.f_code, frame.f_globals, frame.f_lasti, frozenset())
            uses, escapes = uses | flow.uses, escapes or flow.escapes
            if not flow.is_returned:
                break
        frame = frame.f_back
    return uses, escapes


_flows: dict[tuple[CodeType, int, frozenset[Path]], _Flow] = {}


def _flow(code: CodeType, names: dict[str, Any], source: int, held: frozenset[Path]) -> _Flow:
    if (flow := _flows.get(key := (code, source, held))) is None:
        if len(_flows) > 1000:
            _flows.clear()
        flow = _flows[key] = _Flow(code)  # before it runs, as a function may call itself
        flow.run(names, source, held)
    return flow


class _Flow:
    """Where a number goes within one function."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.uses: set[Position] = set()
        self.is_returned = False
        #: Whether it goes where other code can find it, or into a call that cannot be followed.
        self.escapes = False

    def run(self, names: dict[str, Any], source: int, given: frozenset[Path]) -> None:
        """Take every branch. The number is in the variables ``given``, or made at ``source``."""
        steps = list(dis.get_instructions(self.code))
        at = {step.offset: i for i, step in enumerate(steps)}
        ends = [*[step.offset for step in steps[1:]], len(self.code.co_code)]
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
            # Where a call has several instructions, a frame may point at any of them.
            start = steps[i - 1].offset if steps[i - 1].opname == "PRECALL" else step.offset
            span = range(start, ends[i], 2)
            ways = [] if step.opname in _ENDS + _GOES else [(i + 1, False)]
            ways += [(at[step.argval], True)] if step.opcode in dis.hasjrel else []
            for following, jumps in ways:
                after, holding = list(stack), set(held)
                if self._do(step, jumps, after, holding, source in span, names):
                    self.uses.update((self.code, offset) for offset in span)
                pending.append((following, after, holding))

    def _do(
        self,
        step: dis.Instruction,
        jumps: bool,
        stack: list[_Slot],
        held: set[Path],
        is_source: bool,
        names: dict[str, Any],
    ) -> bool:
        """Change ``stack`` and ``held`` as the step does. Say if it computes with the number."""
        name, arg = step.opname, step.arg or 0
        effect = 0 if name == "PRECALL" else dis.stack_effect(step.opcode, step.arg, jump=jumps)
        depth = max(1, len(stack) + (-arg - 1 if name == "CALL" else effect))
        operands, top = stack[depth - 1 :], stack[-1]
        is_used = any(slot.carries for slot in operands)
        if actions := _VARIABLE.findall(name):
            variables = step.argval if len(actions) > 1 else [step.argval]
            for action, variable in zip(actions, variables, strict=True):
                if action == "LOAD":
                    stack.append(_Slot((variable,), (variable,) in held))
                else:
                    self.escapes |= stack[-1].carries and "FAST" not in name
                    _bind(held, (variable,), stack.pop().carries)
        elif name == "LOAD_CONST" and isinstance(step.argval, str):
            stack.append(_Slot((repr(step.argval),)))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            path = top.path and (*top.path, step.argval)
            stack[-1] = _Slot(path, path in held or (top.carries and not _is_flat(step.argval)))
        elif name == "STORE_ATTR" and top.path:
            self.escapes |= stack[-2].carries
            _bind(held, (*top.path, step.argval), stack[-2].carries)
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            value, container, key, *_ = operands[1:]
            self.escapes |= value.carries or is_source
            if container.path and (value.carries or is_source):
                held.add(_item(container, key))
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]":
            path = _item(*operands[:2])
            stack[depth - 1] = _Slot(path, operands[0].carries or path in held)
        elif name in ("CALL", "CALL_KW"):
            stack[depth - 1] = _Slot((), self._call(operands, is_source, held, names))
        elif name in ("LIST_APPEND", "LIST_EXTEND"):
            stack[-1 - arg] = _Slot((), top.carries or stack[-1 - arg].carries)
        elif name == "COPY":
            stack.append(stack[-arg])
        elif name == "SWAP":
            stack[-1], stack[-arg] = stack[-arg], top
        elif name in _COMBINING:
            stack[depth - 1 :] = [_Slot((), is_used)]
        elif name in _PASSING:
            stack[-1:] = [_Slot((), top.carries)] * (1 + max(effect, 0))
        elif not name.startswith(_IDLE):
            stack[depth - 1 :] = [_Slot()]
        stack[:] = stack[:depth] + [_Slot()] * (depth - len(stack))
        return is_used and name in ("BINARY_OP", "CALL", "CALL_KW", "STORE_SUBSCR", "STORE_SLICE")

    def _call(
        self, operands: list[_Slot], is_source: bool, held: set[Path], names: dict[str, Any]
    ) -> bool:
        """Whether the result of a call holds the number."""
        path, args = operands[0].path or operands[1].path, operands[2:]
        if not (is_source or any(slot.carries for slot in operands)):
            return False
        if path[1:] and path[-1] in ("append", "extend", "insert", "fill"):
            held.add(path[:-1])
        if path == ("float",) or (path and _is_flat(path[-1])):
            return False
        if is_source or operands[0].carries:
            return True
        root = path and names.get(path[0], getattr(builtins, path[0], None))
        if _package_of(root) in _LIBRARIES and (isinstance(root, ModuleType) or callable(root)):
            return True
        if type(root) is not FunctionType or path[1:]:
            self.escapes = True
            return False
        parameters = zip(root.__code__.co_varnames[: root.__code__.co_argcount], args, strict=False)
        given = frozenset((name,) for name, slot in parameters if slot.carries)
        inner = _flow(root.__code__, root.__globals__, -1, given)
        self.uses, self.escapes = self.uses | inner.uses, self.escapes or inner.escapes
        return inner.is_returned


def _is_flat(name: str) -> bool:
    return bool(_FLAT.fullmatch(name))


def _package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return str(name).partition(".")[0]


def _item(container: _Slot, key: _Slot) -> Path:
    """The items of a dict are told apart by their names. Those of an array count as the whole."""
    is_text = key.path and key.path[0][0] in "'\""
    return container.path + key.path if container.path and is_text else container.path


def _bind(held: set[Path], path: Path, carries: bool) -> None:
    held -= {old for old in held if old[: len(path)] == path}
    if carries:
        held.add(path)
