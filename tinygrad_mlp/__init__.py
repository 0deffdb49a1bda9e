"""Reverse-mode autodiff on NumPy: build networks, see their graphs, check their gradients."""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING, Any

from numpy import dtype, finfo, iinfo, newaxis

from tinygrad_mlp import functions as _functions
from tinygrad_mlp import linalg, return_types, special
from tinygrad_mlp.core import passes as _passes
from tinygrad_mlp.core.dtypes import NAMED as _NAMED_DTYPES
from tinygrad_mlp.core.dtypes import bfloat16, get_default_dtype, set_default_dtype
from tinygrad_mlp.core.errors import ShapeError
from tinygrad_mlp.core.modes import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from tinygrad_mlp.core.size import Size
from tinygrad_mlp.core.tensor import Tensor, as_tensor
from tinygrad_mlp.functions.construction import from_numpy, tensor
from tinygrad_mlp.functions.devices import Device as device
from tinygrad_mlp.functions.devices import Layout as layout
from tinygrad_mlp.functions.devices import MemoryFormat as memory_format
from tinygrad_mlp.functions.devices import (
    cdouble,
    cfloat,
    channels_last,
    channels_last_3d,
    complex64,
    complex128,
    contiguous_format,
    preserve_format,
    strided,
)
from tinygrad_mlp.functions.foreach import for_each as _for_each
from tinygrad_mlp.functions.generator import (
    Generator,
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from tinygrad_mlp.functions.memory import UntypedStorage
from tinygrad_mlp.functions.sampling import standard_gamma as _standard_gamma
from tinygrad_mlp.functions.switches import (
    are_deterministic_algorithms_enabled,
    get_default_device,
    get_float32_matmul_precision,
    is_anomaly_enabled,
    is_autocast_cpu_enabled,
    is_autocast_enabled,
    set_default_device,
    set_float32_matmul_precision,
    set_num_interop_threads,
    set_printoptions,
    use_deterministic_algorithms,
)
from tinygrad_mlp.functions.typed import (
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from tinygrad_mlp.interop import first_use as _first_use
from tinygrad_mlp.support.allocator import keep_freed_memory as _keep_freed_memory
from tinygrad_mlp.support.locks import load as _load
from tinygrad_mlp.support.publishing import publish as _publish

if TYPE_CHECKING:  # the names that are made or loaded at run time
    from tinygrad_mlp import (
        accelerator,
        amp,
        autograd,
        backends,
        check,
        compiler,
        cuda,
        distributed,
        distributions,
        func,
        functional,
        jit,
        multiprocessing,
        nn,
        numpy,
        onnx,
        optim,
        random,
        sklearn,
        testing,
        training,
        transforms,
        utils,
        version,
        viz,
    )
    from tinygrad_mlp.acceleration import accelerate
    from tinygrad_mlp.amp import GradScaler, autocast
    from tinygrad_mlp.autograd.primitive import primitive
    from tinygrad_mlp.backends import mps, xpu
    from tinygrad_mlp.check import GradcheckError, explain, gradcheck
    from tinygrad_mlp.compiler import (
        CompileError,
        CompileWarning,
        compile,
        get_num_threads,
        set_num_threads,
    )
    from tinygrad_mlp.nn import functional_call
    from tinygrad_mlp.nn.functional import (
        avg_pool1d,
        celu,
        conv1d,
        conv2d,
        conv3d,
        conv_transpose1d,
        conv_transpose2d,
        cosine_similarity,
        layer_norm,
        max_pool1d,
        max_pool2d,
        pairwise_distance,
        selu,
    )
    from tinygrad_mlp.stubs.dtypes import *
    from tinygrad_mlp.stubs.functions import *
    from tinygrad_mlp.training import (
        CheckpointError,
        DataLoader,
        EarlyStopping,
        History,
        TensorDataset,
        fit,
        load,
        save,
    )
    from tinygrad_mlp.transforms import (
        BatchingError,
        checkpoint,
        grad,
        hessian,
        hvp,
        jacobian,
        jvp,
        scan,
        value_and_grad,
        vjp,
        vmap,
    )
    from tinygrad_mlp.viz import draw, summary, to_numpy_source

__version__ = "0.1.0"
__all__ = [
    "BatchingError",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "CheckpointError",
    "CompileError",
    "CompileWarning",
    "DataLoader",
    "DoubleTensor",
    "EarlyStopping",
    "FloatTensor",
    "Generator",
    "GradScaler",
    "GradcheckError",
    "HalfTensor",
    "History",
    "IntTensor",
    "LongTensor",
    "ShapeError",
    "ShortTensor",
    "Size",
    "Tensor",
    "TensorDataset",
    "UntypedStorage",
    "accelerate",
    "accelerator",
    "amp",
    "are_deterministic_algorithms_enabled",
    "as_tensor",
    "autocast",
    "autograd",
    "avg_pool1d",
    "backends",
    "bfloat16",
    "cdouble",
    "celu",
    "cfloat",
    "channels_last",
    "channels_last_3d",
    "check",
    "checkpoint",
    "compile",
    "compiler",
    "complex64",
    "complex128",
    "contiguous_format",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cosine_similarity",
    "cuda",
    "default_generator",
    "device",
    "distributed",
    "distributions",
    "draw",
    "dtype",
    "e",
    "enable_grad",
    "explain",
    "finfo",
    "fit",
    "from_numpy",
    "func",
    "functional",
    "functional_call",
    "get_default_device",
    "get_default_dtype",
    "get_float32_matmul_precision",
    "get_num_threads",
    "get_rng_state",
    "grad",
    "gradcheck",
    "hessian",
    "hvp",
    "iinfo",
    "inf",
    "inference_mode",
    "initial_seed",
    "is_anomaly_enabled",
    "is_autocast_cpu_enabled",
    "is_autocast_enabled",
    "is_grad_enabled",
    "jacobian",
    "jit",
    "jvp",
    "layer_norm",
    "layout",
    "linalg",
    "load",
    "manual_seed",
    "max_pool1d",
    "max_pool2d",
    "memory_format",
    "mps",
    "nan",
    "newaxis",
    "nn",
    "no_grad",
    "onnx",
    "optim",
    "pairwise_distance",
    "pi",
    "preserve_format",
    "primitive",
    "return_types",
    "save",
    "scan",
    "seed",
    "selu",
    "set_default_device",
    "set_default_dtype",
    "set_float32_matmul_precision",
    "set_grad_enabled",
    "set_num_interop_threads",
    "set_num_threads",
    "set_printoptions",
    "set_rng_state",
    "special",
    "strided",
    "summary",
    "tensor",
    "testing",
    "to_numpy_source",
    "training",
    "transforms",
    "use_deterministic_algorithms",
    "utils",
    "value_and_grad",
    "viz",
    "vjp",
    "vmap",
    "xpu",
]
__all__.extend([*_functions.FUNCTIONS, *_NAMED_DTYPES])

_keep_freed_memory()
_load(f"{__name__}.trace")  # now, as loading it later would hide the function of that name
globals().update(_functions.FUNCTIONS | _NAMED_DTYPES)  # tg.sum, tg.float32 and so on
for _path in __name__, linalg.__name__, return_types.__name__, special.__name__:
    _publish(_path)

# The rest loads on first use, so that importing this package costs little more than NumPy.
_PACKAGES = "autograd check compiler nn optim sklearn training transforms utils viz".split()  # noqa: SIM905
_PACKAGES += ["accelerator", "amp", "backends", "cuda", "distributions", "func", "jit", "onnx"]
_PACKAGES += ["distributed", "functional", "testing", "types"]
_PACKAGES += ["multiprocessing", "numpy", "random", "version"]  # in __all__, they would hide others
_EXPORTS = {
    "amp": "autocast GradScaler",
    "acceleration": "accelerate",
    "autograd.primitive": "primitive",
    "check": "gradcheck explain GradcheckError",
    "compiler": "compile get_num_threads set_num_threads CompileError CompileWarning",
    "training": "fit History save load DataLoader TensorDataset EarlyStopping CheckpointError",
    "transforms": "grad value_and_grad vjp jvp jacobian hessian hvp vmap scan checkpoint "
    "BatchingError",
    "nn": "functional_call",
    "nn.functional": "avg_pool1d celu conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "cosine_similarity layer_norm max_pool1d max_pool2d pairwise_distance selu",
    "backends": "mps xpu",
    "viz": "draw summary to_numpy_source",
}
_HOMES = {name: package for package, names in _EXPORTS.items() for name in names.split()}


def _assert(condition: Any, message: str) -> None:
    """PyTorch's spelling of ``assert``, which its own models use."""
    if not condition:
        raise AssertionError(message)


def _load_on_first_use(name: str) -> Any:
    if name in _PACKAGES:
        return _load(f"{__name__}.{name}")
    if name == "range":  # which, in __all__, would hide the built-in one from `import *`
        return _functions.creation.inclusive_range
    if name.endswith("_") and name[:-1] in _functions.FUNCTIONS and hasattr(Tensor, name):
        return getattr(Tensor, name)  # relu_(x) is x.relu_()
    if name.startswith("_foreach_") and hasattr(Tensor, method := name.removeprefix("_foreach_")):
        return globals().setdefault(name, _for_each(method))
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{_elsewhere(name)}")
    value = globals()[name] = getattr(_load(f"{__name__}.{_HOMES[name]}"), name)
    return value


def _elsewhere(name: str) -> str:
    """Where a layer, a loss or an optimiser is, for someone who looked for it here."""
    if not name.startswith("_"):  # tools probe every module for such names
        for package in "nn", "nn.functional", "optim":
            if name in _load(f"{__name__}.{package}").__all__:
                return f". Write tg.{package}.{name}"
    return ""


if not TYPE_CHECKING:  # to a type checker, it would make every name valid

    def __getattr__(name: str) -> Any:
        return _load_on_first_use(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
