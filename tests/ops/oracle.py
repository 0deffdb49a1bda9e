"""Plain central differences. This shares no code with the package's own checker."""

import numpy as np

import tinygrad_mlp as tg

STEP = 1e-5
TOLERANCE = {np.dtype("float64"): 2e-6, np.dtype("float32"): 5e-4}


def slope(function, arrays, position, direction):
    """The derivative of a scalar function of float64 arrays, as one of them moves."""

    def at(step):
        moved = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
        moved[position] = np.asarray(moved[position] + step * direction)
        return float(function(*moved))

    return (at(STEP) - at(-STEP)) / (2 * STEP)


def leaves(arrays):
    return [tg.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]


def gradients(loss, tensors, create_graph=False):
    """The gradient for each float tensor, with zeros where there is none."""
    floats = [x for x in tensors if x.requires_grad]
    if not loss.requires_grad:
        return [tg.zeros_like(x) for x in floats]
    return tg.autograd.grad(loss, floats, create_graph=create_graph, materialize_grads=True)


def weights(shape, seed):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape) * (-1.0) ** np.indices(shape).sum(0)


def scalar(function):
    """A scalar that is curved in the result, so that even a linear op has a second derivative."""

    def loss(*tensors):
        out = function(*tensors).double()
        return (out * weights(out.shape, 1) + (out / 4).sin()).sum()

    return loss


def along_gradient(loss):
    """A scalar made of the gradient of ``loss``."""

    def projected(*tensors):
        parts = gradients(loss(*tensors), tensors, create_graph=True)
        return sum((g.double() * weights(g.shape, 2 + i)).sum() for i, g in enumerate(parts))

    return projected


def assert_derivatives(function, arrays, order=2):
    """The derivatives of ``function``, a function of Tensors, agree with finite differences."""
    loss = scalar(function)
    floats = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]
    for level in range(1, order + 1):
        tensors = leaves(arrays)
        for i, g in zip(floats, gradients(loss(*tensors), tensors), strict=True):
            assert (g.shape, g.dtype) == (arrays[i].shape, arrays[i].dtype)
            direction = np.random.default_rng(i).normal(size=g.shape)
            terms = g.numpy() * direction
            measured = slope(lambda *xs, f=loss: f(*leaves(xs)).item(), arrays, i, direction)
            allowed = TOLERANCE[g.dtype] * (1 + np.abs(terms).sum())
            assert abs(terms.sum() - measured) <= allowed, f"order {level}, operand {i}"
        loss = along_gradient(loss)
