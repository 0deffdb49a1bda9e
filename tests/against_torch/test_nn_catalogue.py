import itertools

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tests.against_torch.test_nn import compare, same
from tests.nn.catalogue import CASES, ready
from tinygrad_mlp import nn

torch = pytest.importorskip("torch")
pytest.importorskip("torch.nn.utils.prune")
T = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:::torch")


COMPARABLE = [c for c in CASES if "gumbel" not in c.call and "Hardsigmoid" not in c.module]


@pytest.mark.parametrize("case", COMPARABLE, ids=str)
def test_values_gradients_and_state(case):
    (ours, run, arrays), (theirs, expected, _) = ready(case, tg), ready(case, torch)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    for training in [False] if case.is_random else [True, True, False]:
        mine, other = ([lib.tensor(a, requires_grad=True) for a in arrays] for lib in (tg, torch))
        results = run(ours.train(training), *mine), expected(theirs.train(training), *other)
        for outputs in results:
            sum(
                (y * (i + 1)).sin().sum() for i, y in enumerate(outputs) if y.requires_grad
            ).backward()
        for a, b in zip(*results, strict=True):
            same(a, b)
            assert a.is_contiguous() or not b.is_contiguous()  # or a reshape would be no view
        for a, b in zip([*mine, *ours.parameters()], [*other, *theirs.parameters()], strict=True):
            same(a.grad, b.grad)
    for a, b in zip(ours.buffers(), theirs.buffers(), strict=True):
        same(a, b)


def test_rounds_of_pruning():
    def pruned(lib):
        prune, layers = lib.nn.utils.prune, [lib.nn.Linear(6, 5), lib.nn.Conv1d(4, 6, 2)]
        for layer in layers:
            layer.weight.data, layer.bias = lib.tensor(draws(*layer.weight.shape)), None
        first, second = layers
        prune.l1_unstructured(first, "weight", 4, lib.tensor(draws(6, 5).T.copy()))
        prune.ln_structured(second, "weight", 0.34, 2, 0)
        prune.ln_structured(second, "weight", 0.5, 1, 0)
        prune.ln_structured(first, "weight", 1, 2, -1)
        second.weight_orig.data *= 1.1  # so that no two elements tie
        second(lib.zeros(4, 2).double())  # until which PyTorch keeps the old weight
        prune.global_unstructured([(x, "weight") for x in layers], prune.L1Unstructured, amount=0.3)
        assert prune.is_pruned(first) and not prune.is_pruned(prune.remove(first, "weight"))
        return {**first.state_dict(), **second.state_dict()}

    ours, theirs = pruned(tg), pruned(torch)
    assert list(ours) == list(theirs)
    for name, found in ours.items():
        same(found, theirs[name])


def both(name, *args, **kwargs):
    return [lambda *xs, lib=lib: getattr(lib, name)(*xs, *args, **kwargs) for lib in (F, T)]


def draws(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area", "bilinear", "bicubic"])
def test_interpolate_over_many_sizes(mode):
    targets = [{"size": (n, 12 - n)} for n in range(1, 11)]
    targets += [{"scale_factor": s} for s in (0.7, 1, (1.6, 0.7), 2, 2.1, 2.5, 3)]
    # If a factor leaves a size as it is, PyTorch's smooth modes get their gradient wrong.
    targets += [{"scale_factor": 1.1}] * (mode[:2] != "bi")
    flags = [None] if mode[:2] != "bi" else [False, True]
    for shape, target, aligned, smooth in itertools.product(
        [(2, 6), (5, 7), (14, 3)], targets, flags, flags
    ):
        settings = dict(target, mode=mode, align_corners=aligned, antialias=bool(smooth))
        compare(*both("interpolate", **settings), draws(1, 2, *shape))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_the_same_pixels(mode):
    for old, new in itertools.product(range(1, 50), repeat=2):
        ours, theirs = both("interpolate", (1, new), mode=mode)
        x = np.arange(old, dtype=np.float32)[None, None, None]
        assert ours(x).tolist() == theirs(torch.tensor(x)).tolist(), (old, new)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode, padding, aligned):
    for height in 1, 4:
        ours, theirs = both("grid_sample", mode, padding, aligned)
        compare(ours, theirs, draws(2, 3, height, 5), 2 * draws(2, 6, 7, 2))
    compare(*both("affine_grid", (2, 1, 3, 1), aligned), draws(2, 2, 3))


def test_transposed_convolution_over_all_small_settings():
    for size, stride, padding, extra, dilation in itertools.product(
        (1, 2, 9), (1, 3), (0, 1), (0, 1), (1, 2)
    ):
        if extra < max(stride, dilation):
            pair = both("conv_transpose1d", stride, padding, extra, 2, dilation)
            compare(*pair, draws(2, 4, 5), draws(4, 3, size), draws(6))


@pytest.mark.parametrize("name", ["relu6", "hardtanh", "hardshrink", "softshrink", "celu"])
def test_kinks(name):
    compare(*both(name), np.array([-3, -1, -0.5, 0, 0.5, 1, 3, 6]))


def test_hardsigmoid():
    """In float32, since PyTorch's slope is the float32 nearest to 1/6 in every dtype."""
    x, y = (lib.linspace(-4, 4, 9).requires_grad_() for lib in (tg, torch))
    ours, theirs = nn.Hardsigmoid()(x), torch.nn.Hardsigmoid()(y)
    ours.sum().backward()
    theirs.sum().backward()
    same(ours, theirs)
    same(x.grad, y.grad)


def test_embeddings_that_limit_norms_and_scale_gradients():
    settings = {"max_norm": 1.0, "scale_grad_by_freq": True}
    ours, theirs = (lib.Embedding(5, 3, **settings).double() for lib in (nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    compare(ours, theirs, np.array([[0, 3, 3], [3, 1, 0]]))
    same(ours.weight, theirs.weight)
    same(ours.weight.grad, theirs.weight.grad)


def test_dirac():
    same(*[lib.nn.init.dirac_(lib.ones(6, 2, 3, 4), 2) for lib in (tg, torch)])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_backward_hooks_see_the_same(requires_grad):
    def run(lib):
        layer, seen = lib.nn.Bilinear(2, 2, 1).double(), []
        lib.nn.init.ones_(layer.weight)

        def hook(module, grad_input, grad_output):
            seen.append([g if g is None else g.tolist() for g in (*grad_input, *grad_output)])
            return tuple(g if g is None else g * 2 for g in grad_input)

        layer.register_full_backward_hook(hook)
        layer.register_full_backward_hook(hook, prepend=True)
        layer.register_full_backward_pre_hook(lambda module, grads: (grads[0] + 1,))
        x = lib.tensor([[1.0, 2.0]], dtype=lib.float64, requires_grad=requires_grad)
        (3 * layer(x, x.detach())).sum().backward()
        return seen, layer.weight.grad.tolist(), x.grad.tolist() if requires_grad else None

    assert run(tg) == run(torch)
