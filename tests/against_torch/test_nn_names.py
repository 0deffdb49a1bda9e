"""All of ``torch.nn``'s names, keywords and defaults are here, but for those listed."""

import importlib
import inspect
import re

import pytest

from tests.against_torch.test_signatures import shared

torch = pytest.importorskip("torch")

PACKAGES = (
    "nn nn.init nn.functional nn.utils nn.utils.rnn nn.utils.parametrize nn.utils.parametrizations"
)
ABSENT = """AdaptiveLogSoftmaxWithLoss Container CrossMapLRN2d FractionalMaxPool.d NLLLoss2d
    LinearCrossEntropy.* UninitializedBuffer factory_kwargs .*_with_indices conv_tbc
    fractional_max_pool.d .*_mm ScalingType SwizzleType linear_cross_entropy native_channel_shuffle
    assert_int_or_pair convert_.*_memory_format fuse_.* transfer_parametrizations_and_params"""
ABSENT_METHODS = {"bfloat16", "ipu", "mtia", "xpu", "share_memory"}
#: These are not implemented, or go by position only.
OTHER_KEYWORDS = {
    "Hardtanh": "min_value max_value",
    "orthogonal": "use_trivialization",
    "normalize": "out",  # it is accepted, but by a decorator
    "RMSNorm.forward": "x",
    "append": "module value",
    "extend": "modules values sequential",
    "insert": "module",
    "pop": "key",
}


def both(package):
    return [importlib.import_module(f"{lib}.{package}") for lib in ("tinygrad_mlp", "torch")]


@pytest.mark.parametrize("package", PACKAGES.split())
def test_names(package):
    ours, theirs = both(package)
    missing = [
        name
        for name, thing in vars(theirs).items()
        if name[0] != "_"
        and callable(thing)
        and not hasattr(ours, name)
        and str(thing.__module__).startswith(("torch.nn", "torch._C._nn"))
        and not any(re.fullmatch(pattern, name) for pattern in ABSENT.split())
        and name in getattr(theirs, "__all__", [name])
    ]
    assert not missing


def test_methods_of_module():
    ours, theirs = (package.Module for package in both("nn"))
    methods = {name for name, x in vars(theirs).items() if name[0] != "_" and inspect.isfunction(x)}
    assert {name for name in methods if not hasattr(ours, name)} == ABSENT_METHODS


def parameters(function):
    function = torch._jit_internal.boolean_dispatched.get(function, {}).get("if_false", function)
    try:
        found = inspect.signature(function.__init__ if isinstance(function, type) else function)
    except ValueError:  # it is written in C++
        return {}
    return {name: p for name, p in found.parameters.items() if name != "self"}


@pytest.mark.parametrize("package", PACKAGES.split())
def test_keywords_and_defaults(package):
    differences, compared = [], 0
    for path, ours, theirs in shared(*both(package), package):
        own = parameters(ours)
        known = " ".join(names for key, names in OTHER_KEYWORDS.items() if path.endswith(key))
        if path.startswith(("Parameter.", "Buffer.")) or any(
            p.kind is p.VAR_KEYWORD for p in own.values()
        ):
            continue
        for name, p in parameters(theirs).items():
            if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or name in known.split():
                continue
            compared += 1
            same_default = name in own and (own[name].default == p.default or name == "activation")
            if not (same_default and own[name].kind <= p.kind):
                differences.append((path, name))
    assert not differences and compared > 5
