"""An argument that is passed by position means here what it means in PyTorch, or raises."""

import ast
import functools
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest

import tinygrad_mlp as tg

torch = pytest.importorskip("torch")

PACKAGES = "autograd linalg nn nn.functional nn.init nn.utils optim optim.lr_scheduler utils.data"


@functools.cache
def definitions(file, owner=None):
    """The stub of each overload of the functions that PyTorch writes in C++."""
    body = ast.parse((Path(torch.__file__).parent / "_C" / file).read_text()).body
    if owner:
        body = next(node for node in body if getattr(node, "name", None) == owner).body
    return [node for node in body if isinstance(node, ast.FunctionDef)]


@functools.cache
def stubs(file, owner=None):
    """The positional arguments of each of those."""
    found = {}
    for node in definitions(file, owner):
        names = [arg.arg for arg in node.args.posonlyargs + node.args.args]
        found.setdefault(node.name, []).append(names + ["*"] * bool(node.args.vararg))
    return found


def positional(function):
    if isinstance(function, type):  # whose __new__ may take anything
        return (positional(function.__init__) or [None])[1:]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    return [
        "*" if p.kind is p.VAR_POSITIONAL else p.name
        for p in parameters
        if p.kind <= p.VAR_POSITIONAL
    ]


def overloads(function):
    """Each list of positional arguments that a function of PyTorch's takes."""
    dispatched = torch._jit_internal.boolean_dispatched
    names = positional(dispatched[function]["if_false"] if function in dispatched else function)
    if names is not None and "*" not in names[:2]:
        return [names]
    name, owner = function.__name__, getattr(function, "__objclass__", None)
    if owner is not None:
        return stubs("__init__.pyi", owner.__name__).get(name, [])
    if name.startswith("linalg_"):
        schema = getattr(torch.ops.aten, name).default._schema
        return [[argument.name for argument in schema.arguments if not argument.kwarg_only]]
    in_cpp = stubs("_nn.pyi") | stubs("_VariableFunctions.pyi")
    return in_cpp.get(name, []) if names is None else [names]


def shared(ours, theirs, path):
    """The functions, classes and methods of one name, with that name."""
    for name in getattr(ours, "__all__", None) or dir(ours):
        a, b = getattr(ours, name), getattr(theirs, name, None)
        if ours is tg.Tensor and callable(a) and positional(a) == ["self", "*"]:
            a = getattr(ours, name.removesuffix("_"), a)  # add_ hands its arguments to add
        is_ours = str(getattr(a, "__module__", "")).startswith("tinygrad_mlp")
        if name.startswith("_") or not (is_ours and callable(a) and callable(b)):
            continue
        yield f"{path}.{name}", a, b
        if isinstance(a, type) and isinstance(b, type):
            yield from shared(a, b, name)


def pairs():
    # That method has no stub, and would be taken for the function torch.from_file.
    found = [pair for pair in shared(tg, torch, "tg") if pair[0] != "UntypedStorage.from_file"]
    for package in PACKAGES.split():
        modules = [importlib.import_module(f"{m.__name__}.{package}") for m in (tg, torch)]
        found += shared(*modules, package)
    found += [
        ("checkpoint", tg.checkpoint, importlib.import_module("torch.utils.checkpoint").checkpoint)
    ]
    found += [("gradcheck", tg.autograd.gradcheck, torch.autograd.gradcheck)]
    found += [("functional_call", tg.functional_call, torch.func.functional_call)]
    return list({(id(a), id(b)): (name, a, b) for name, a, b in reversed(found)}.values())


#: Our name for an argument, and PyTorch's names for the same thing.
SYNONYMS = {
    "a": "from_",
    "array": "ndarray",
    "axis0": "dim0",
    "axis1": "dim1",
    "b": "to",
    "count": "num",
    "dtype": "d",
    "elements": "element",
    "fn": "func",
    "fun": "func",
    "function": "model orig_func",
    "in_axes": "in_dims",
    "index": "key",
    "indices_or_sections": "indices sections tensor_indices_or_sections",
    "input": "self x",
    "item": "module value",
    "items": "modules parameters sequential values",
    "out_axes": "out_dims",
    "requires_grad": "mode",
    "split_size_or_sections": "split_size",
    "self": "cls",
    "src": "other value",
    "state": "_new_state",
    "test_elements": "test_element",
}

#: PyTorch tells several forms of these apart by the types or the number of the arguments.
OVERLOADED = {
    "add": ["m.add(x, 2, x)"],
    "addbmm": ["m.addbmm(2, x, x[None], x[None])"],
    "addcdiv": ["m.addcdiv(x, 2, x, x)"],
    "addcmul": ["m.addcmul(x, 2, x, x)"],
    "addmm": ["m.addmm(2, x, x, x)", "m.addmm(2, x, 3, x, x)"],
    "addmv": ["m.addmv(2, x[0], x, x[0])"],
    "addr": ["m.addr(2, x, x[0], x[0])"],
    "baddbmm": ["m.baddbmm(2, x, x[None], x[None])"],
    "arange": ["m.arange(3)", "m.arange(1, 3)"],
    "count_nonzero": ["x.count_nonzero(0, 1)"],
    "max": ["x.max(x.T)", "x.max(m.tensor(1))", "x.max(1, True)[0]"],
    "min": ["x.min(x.T)", "x.min(m.tensor(1))", "x.min(1, True)[0]"],
    "randint": ["m.randint(1, (2,))", "m.randint(3, 4, (2,))"],
    "randint_like": ["m.randint_like(x, 1)", "m.randint_like(x, 3, 4)"],
    "random_": ["x.random_(1)", "x.random_(3, 4)"],
    "repeat_interleave": ["m.repeat_interleave(m.tensor([1, 2]))"],
    "result_type": [],  # its arguments have a name for each mix of tensors and numbers
    "squeeze": ["x[None, None].squeeze(0, 1)"],
    "std": ["x.std(False)", "x.std(True)", "x.std(0, False, True)"],
    "std_mean": ["m.stack(m.std_mean(x, False))", "m.stack(m.std_mean(x, 0, False, True))"],
    "sub": ["m.sub(x, 2, x)"],
    "tensor": [],  # PyTorch takes only the data by position, whatever its stub says
    "to": ["x.to(m.int64, True)", "x.to('cpu', m.int64, False, True)"],
    "type": ["x.type(m.int64)"],
    "var": ["x.var(False)", "x.var(True)", "x.var(0, False, True)"],
    "var_mean": ["m.stack(m.var_mean(x, False))", "m.stack(m.var_mean(x, 0, False, True))"],
    "view": ["x.view(m.int32)"],
}


def mismatches(ours, theirs):
    """The pairs of names that stand at one position and are not the same thing."""
    names = positional(ours)
    for others in overloads(theirs):
        for i, (a, b) in enumerate(zip(names, others, strict=False)):
            if "*" in (a, b):
                break
            is_subject = i == 0 and b in ("self", "input")
            if not (a == b or is_subject or b in SYNONYMS.get(a, "").split()):
                yield a, b


def test_positional_arguments_stand_in_the_same_order():
    compared = [(name, ours, theirs) for name, ours, theirs in pairs() if overloads(theirs)]
    found = {
        name: wrong
        for name, ours, theirs in compared
        if name.split(".")[-1] not in OVERLOADED and (wrong := list(mismatches(ours, theirs)))
    }
    assert found == {} and len(compared) > 800


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize("call", [call for calls in OVERLOADED.values() for call in calls])
def test_each_overload_means_the_same_or_raises(call):
    def result(m):
        return eval(call, {"m": m, "x": m.tensor([[1.0, 0.0], [3.0, 5.0]])}).numpy()

    expected = result(torch)
    try:
        found = result(tg)
    except (TypeError, ValueError):
        return
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


#: PyTorch's keywords, outside nn, that we lack. docs/from-pytorch.md lists them.
LACKING = """_disable_byteorder_record copy cudnn_enable device grad_variables implicit names
    out_dtype pickle_module reduce sparse_grad storage wrap get_infos unpack_data unpack_pivots
    storage_offset stride"""
#: And its names for arguments that we take by position, or under another name.
POSITIONAL = """d dim0 dim1 dtype element from_ func indices input mode ndarray num orig_func other
    scalar scalar1 scalar2 sections size tensor_indices_or_sections test_element to"""


def keywords(function, name):
    """All that one of PyTorch's functions takes by keyword, in any overload."""
    try:
        parameters = inspect.signature(function).parameters.values()
        return {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    except ValueError:
        is_method = hasattr(function, "__objclass__")
        place = ("__init__.pyi", "TensorBase") if is_method else ("_VariableFunctions.pyi",)
        forms = [node.args for node in definitions(*place) if node.name == name]
        return {arg.arg for form in forms for arg in form.args + form.kwonlyargs}


def test_every_keyword_outside_nn_is_taken_or_listed():
    missing = set()
    for path, ours, theirs in pairs():
        name, is_nn = path.split(".")[-1], "nn" in str(getattr(theirs, "__module__", "")).split(".")
        own = inspect.signature(ours).parameters
        passes_on = name == ours.__name__ + "_" or any(
            p.kind is p.VAR_KEYWORD for p in own.values()
        )
        if not (is_nn or passes_on or path.startswith(("nn", "linalg", "gradcheck"))):
            missing |= keywords(theirs, name) - {*own, "self", "cls", "out"}
    assert missing - {*LACKING.split(), *POSITIONAL.split()} == set()
