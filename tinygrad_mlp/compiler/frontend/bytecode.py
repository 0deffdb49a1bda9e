"""What a function can do, read from its bytecode without running it."""

from __future__ import annotations

import dis
import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

from tinygrad_mlp.support.callsite import Position

Block = list[dis.Instruction]

# The instructions of Python 3.11 to 3.15 whose effects are understood. Apart from the lookups that
# ``summarise`` lists, each works only on the stack, or calls a special method of an object there.
_KNOWN = re.compile(
    r"""
    BEFORE_WITH | BINARY_(OP|SLICE|SUBSCR) | BUILD_(CONST_KEY_MAP|LIST|MAP|SET|SLICE|STRING|TUPLE)
    | CALL(_FUNCTION_EX|_KW)? | CHECK_EXC_MATCH | CLEANUP_THROW | COMPARE_OP | CONTAINS_OP
    | CONVERT_VALUE | COPY(_FREE_VARS)? | DICT_(MERGE|UPDATE) | END_(FOR|SEND) | EXTENDED_ARG
    | FOR_ITER | FORMAT_(SIMPLE|VALUE|WITH_SPEC) | GET_(ITER|LEN|YIELD_FROM_ITER)
    | IMPORT_(FROM|NAME) | IS_OP | JUMP_(BACKWARD(_NO_INTERRUPT)?|FORWARD|IF_(FALSE|TRUE)_OR_POP)
    | KW_NAMES | LIST_(APPEND|EXTEND|TO_TUPLE) | MAKE_(CELL|FUNCTION) | MAP_ADD
    | (LOAD|STORE|DELETE)_(ATTR|DEREF|GLOBAL) | (STORE|DELETE)_SUBSCR | STORE_SLICE
    | (LOAD|STORE|DELETE)_FAST(_AND_CLEAR|_BORROW|_CHECK)?(_(LOAD|STORE)_FAST(_BORROW)?)?
    | LOAD_(ASSERTION_ERROR|CLOSURE|COMMON_CONSTANT|CONST|METHOD|SMALL_INT|SPECIAL|SUPER_ATTR)
    | MATCH_(CLASS|KEYS|MAPPING|SEQUENCE) | NOP | NOT_TAKEN | POP_(EXCEPT|ITER|TOP)
    | POP_JUMP_((BACK|FOR)WARD_)?IF_(FALSE|NONE|NOT_NONE|TRUE) | PRECALL | PUSH_(EXC_INFO|NULL)
    | RAISE_VARARGS | RERAISE | RESUME | RETURN_(CONST|GENERATOR|VALUE) | SEND
    | SET_(ADD|FUNCTION_ATTRIBUTE|UPDATE) | SWAP | TO_BOOL | UNARY_(INVERT|NEGATIVE|NOT|POSITIVE)
    | UNPACK_(EX|SEQUENCE) | WITH_EXCEPT_START | YIELD_VALUE
    | INTRINSIC_(LIST_TO_TUPLE|STOPITERATION_ERROR|UNARY_POSITIVE)
    """,
    re.VERBOSE,
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_SIMPLE_LOADS = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"),
    *("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF"),
)
_NO_FALLTHROUGH = {"RETURN_CONST", "RETURN_VALUE", "RAISE_VARARGS", "RERAISE"}
_NO_FALLTHROUGH |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_JUMPS, _NAMING = set(dis.hasjrel), set(dis.hasname)
_is_known = functools.cache(_KNOWN.fullmatch)
# Python itself never catches these, as it does an AttributeError or a StopIteration.
_ERRORS = (
    "AssertionError",
    "Exception",
    "NotImplementedError",
    "RuntimeError",
    "TypeError",
    "ValueError",
)
_PADDING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")


class Reference(NamedTuple):
    """A global, a closure variable or an import, with the attributes that are at once read of it.

    So ``np.linalg.norm(x)`` uses that one function, and the rest of NumPy stays out of reach.
    """

    kind: Literal["global", "closure", "import"]
    name: str
    attributes: tuple[str, ...]
    position: Position
    #: Whether it is ``getattr`` or ``hasattr``, called with a constant name.
    by_constant: bool = False


@dataclass
class CodeSummary:
    """What one function, with the lambdas and comprehensions inside it, can look up."""

    references: list[Reference] = field(default_factory=list)
    #: The attributes that it names, other than those in ``references``.
    names: dict[str, Position] = field(default_factory=dict)
    #: Those of them that it sets or deletes.
    stores: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    #: Where it first does each of these things, if it does.
    formats: Position | None = None
    matches_class: Position | None = None
    compares_identity: Position | None = None
    #: The first instruction that is not understood.
    unknown: tuple[str, Position] | None = None
    #: Whether it can stop an exception.
    catches: bool = False


@functools.lru_cache(maxsize=4096)
def _summary(code: CodeType, identity: int, with_errors: bool) -> CodeSummary:
    summary = CodeSummary()
    _read(code, set(code.co_freevars), summary, with_errors)
    return summary


def summarise(code: CodeType, with_errors: bool) -> CodeSummary:
    """The summary of a function's code.

    Without ``with_errors`` it leaves out the code that can only end in raising an error, such as
    an assertion's message. A call that returns has run none of that, unless something catches.
    """
    return _summary(code, id(code), with_errors)  # equal code may stand in another file


def _read(code: CodeType, closure: set[str], summary: CodeSummary, with_errors: bool) -> None:
    blocks = _blocks(code)
    count = Counter(instruction.opname for block in blocks for instruction in block)
    summary.catches |= (
        count["PUSH_EXC_INFO"] > count["WITH_EXCEPT_START"] or code.co_name == "__exit__"
    )
    for block in blocks if with_errors else _without_errors(blocks):
        block = [instruction for instruction in block if instruction.opname not in _PADDING]
        for constant in _flattened([i.argval for i in block if i.opname == "LOAD_CONST"]):
            if isinstance(constant, str):
                summary.strings.add(constant)
            elif isinstance(constant, CodeType):
                _read(constant, closure.intersection(constant.co_freevars), summary, with_errors)
        i = 0
        while i < len(block):
            i += _read_one(block, i, (code, block[i].offset), closure, summary)


def _flattened(constants: Any) -> Iterator[Any]:
    for constant in constants:
        yield from _flattened(constant) if isinstance(constant, tuple | frozenset) else [constant]


def _blocks(code: CodeType) -> list[Block]:
    """The basic blocks: runs of instructions that are entered at the top and left at the bottom."""
    blocks: list[Block] = [[]]
    for instruction in dis.Bytecode(code):
        if instruction.is_jump_target:
            blocks.append([])
        blocks[-1].append(instruction)
        if instruction.opcode in _JUMPS or instruction.opname in _NO_FALLTHROUGH:
            blocks.append([])
    return [block for block in blocks if block]


def _without_errors(blocks: list[Block]) -> list[Block]:
    """The blocks from which some path does not end in raising an error."""
    failing: set[int | None] = set()
    following = None
    for block in reversed(blocks):
        last = block[-1]
        successors = [last.argval] if last.opcode in _JUMPS else []
        successors += [] if last.opname in _NO_FALLTHROUGH else [following]
        fails = failing.issuperset(successors) if successors else _raises_error(block)
        following = block[0].offset
        if fails and all(instruction.opname != "YIELD_VALUE" for instruction in block):
            failing.add(following)
    return [block for block in blocks if block[0].offset not in failing]


def _raises_error(block: Block) -> bool:
    """Whether a block ends with ``raise ValueError(...)`` or the like."""
    if (block[-1].opname, block[-1].arg) != ("RAISE_VARARGS", 1):
        return False
    depth = 1
    for instruction in reversed(block[:-1]):  # back to where the expression starts
        depth -= dis.stack_effect(instruction.opcode, instruction.arg)
        if depth <= 0:
            named = instruction.opname in ("LOAD_GLOBAL", "LOAD_COMMON_CONSTANT")
            name = getattr(instruction.argval, "__name__", instruction.argval)
            is_assertion = instruction.opname == "LOAD_ASSERTION_ERROR"
            return is_assertion or (named and (name in _ERRORS or instruction.argrepr in _ERRORS))
    return False


def _read_one(block: Block, i: int, at: Position, closure: set[str], summary: CodeSummary) -> int:
    """Add one instruction to the summary. Return how many instructions that has dealt with."""
    instruction, before = block[i], block[i - 1] if i else None
    opname, name = instruction.opname, instruction.argval
    if opname.startswith("CALL_INTRINSIC"):
        opname = instruction.argrepr
    if not _is_known(opname):
        summary.unknown = summary.unknown or (opname, at)
    elif opname.endswith("_GLOBAL") or (opname.endswith("_DEREF") and name in closure):
        if name == "__class__" and before and before.argval == "super":
            return 1
        constant = _constant_attribute(block, i) if opname == "LOAD_GLOBAL" else None
        if constant is not None:
            summary.names.setdefault(constant, at)
        attributes = _attributes(block, i + 1) if opname.startswith("LOAD") else ()
        kind: Any = "global" if opname.endswith("_GLOBAL") else "closure"
        summary.references.append(Reference(kind, name, attributes, at, constant is not None))
        return 1 + len(attributes)
    elif opname == "IMPORT_NAME":
        return _read_import(block, i, at, summary)
    elif instruction.opcode in _NAMING:
        summary.names.setdefault(name, at)
        if opname in ("STORE_ATTR", "DELETE_ATTR"):
            summary.stores.add(name)
    elif opname.startswith(("FORMAT", "CONVERT")) or instruction.argrepr in ("%", "%="):
        summary.formats = summary.formats or at
    elif opname == "MATCH_CLASS":
        summary.matches_class = summary.matches_class or at
    elif opname == "IS_OP" and not (before and before.opname in _SIMPLE_LOADS[:3]):
        summary.compares_identity = summary.compares_identity or at
    return 1


def _attributes(block: Block, start: int) -> tuple[str, ...]:
    stop = start
    while stop < len(block) and block[stop].opname in _ATTRIBUTE_LOADS:
        stop += 1
    return tuple(instruction.argval for instruction in block[start:stop])


def _constant_attribute(block: Block, i: int) -> str | None:
    """The "name" of ``getattr(x.y, "name", default)``, which is as plain as ``x.y.name``."""
    if block[i].argval not in ("getattr", "hasattr"):
        return None
    arguments = []
    for instruction in block[i + 1 :]:
        if instruction.opname in (*_SIMPLE_LOADS, "LOAD_GLOBAL"):
            arguments.append(instruction)
        elif instruction.opname != "LOAD_ATTR" or len(arguments) != 1:
            called = instruction.opname == "CALL" and instruction.arg == len(arguments) >= 2
            constant = called and arguments[1].opname == "LOAD_CONST"
            return arguments[1].argval if constant and type(arguments[1].argval) is str else None
    return None


def _read_import(block: Block, i: int, at: Position, summary: CodeSummary) -> int:
    """The two instructions before it give the number of leading dots, and the names wanted."""
    module, wanted = "." * block[i - 2].argval + block[i].argval, block[i - 1].argval
    if wanted:
        summary.references += [Reference("import", module, (name,), at) for name in wanted]
    else:  # ``import a.b`` gives ``a``, of which any attribute may then be read
        summary.references.append(Reference("import", module.partition(".")[0], (), at))
    return 1


def returns_item(code: CodeType, offset: int) -> bool:
    """Whether the call at ``offset`` is that of ``return x.item()``."""
    for block in _blocks(code):
        last = [instruction for instruction in block if instruction.opname not in _PADDING][-3:]
        if len(last) == 3 and last[0].offset < offset < last[2].offset:
            load, call, end = last
            is_item = load.opname in _ATTRIBUTE_LOADS and load.argval == "item"
            return is_item and (call.opname, call.arg, end.opname) == ("CALL", 0, "RETURN_VALUE")
    return False
