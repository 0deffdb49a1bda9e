"""JAX's contenders, with optax's Adam and donated buffers."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import jax_networks
import networks
import numpy as np
import optax
from workloads import LEARNING_RATE, VISCOSITY, Custom

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


def parameters(work):
    if isinstance(work, Custom):
        jax.config.update("jax_enable_x64", False)
        return {name: jnp.array(x) for name, x in networks.weights(work).items()}
    jax.config.update("jax_enable_x64", work.dtype == "float64")
    layers = [{"w": jnp.array(w.T), "b": jnp.array(b)} for w, b in work.weights()]
    for layer in layers[:-1] if work.norm else ():
        layer.update(scale=jnp.ones_like(layer["b"]), shift=jnp.zeros_like(layer["b"]))
    return layers


def forward(work, layers, x, key=None):
    if isinstance(work, Custom):
        return getattr(jax_networks, work.kind)(work, layers, x)
    for number, (layer, activation) in enumerate(zip(layers, work.hidden(), strict=False)):
        x = x @ layer["w"] + layer["b"]
        if work.norm:  # no running statistics are kept, which can only favour JAX
            axis = 0 if work.norm == "batch" else -1
            spread = jax.lax.rsqrt(x.var(axis, keepdims=True) + 1e-5)
            x = (x - x.mean(axis, keepdims=True)) * spread * layer["scale"] + layer["shift"]
        x = ACTIVATIONS[activation](x)
        if work.dropout:
            kept = jax.random.bernoulli(jax.random.fold_in(key, number), 1 - work.dropout, x.shape)
            x = jnp.where(kept, x / (1 - work.dropout), 0)
    return x @ layers[-1]["w"] + layers[-1]["b"]


def loss_of(work, layers, x, y, key):
    if work.loss == "burgers":

        def u(point):
            return forward(work, layers, point)[0]

        def residual(point):
            along_x = jnp.array([1, 0], point.dtype)
            (value, slopes), (_, bends) = jax.jvp(jax.value_and_grad(u), (point,), (along_x,))
            return slopes[1] + value * slopes[0] - VISCOSITY * bends[0]

        return (jax.vmap(residual)(x) ** 2).mean()
    out = forward(work, layers, x, key)
    if work.loss == "mse":
        return ((out - y) ** 2).mean()
    return optax.softmax_cross_entropy_with_integer_labels(out, y).mean()


def training(work):
    """The first state, and ``step(state, x, y)``."""
    layers, adam = parameters(work), optax.adam(LEARNING_RATE)

    def step(state, x, y):
        layers, moments, key = state
        key, now = jax.random.split(key) if work.dropout else (None, None)
        loss, grads = jax.value_and_grad(loss_of, 1)(work, layers, x, y, now)
        updates, moments = adam.update(grads, moments)
        return (optax.apply_updates(layers, updates), moments, key), loss

    return (layers, adam.init(layers), jax.random.key(0) if work.dropout else None), step


def jit(work):
    state, step = training(work)
    step = jax.jit(step, donate_argnums=0)
    batches = [(jnp.array(x), jnp.array(y)) for x, y in zip(*work.data(), strict=True)]
    batches = itertools.cycle(jax.block_until_ready(batches))

    def run(count):
        nonlocal state
        for x, y in itertools.islice(batches, count):
            state, loss = step(state, x, y)
        return jax.block_until_ready((state, loss))[1].item()

    return run


def scan(work):
    state, step = training(work)
    steps = work.steps_per_epoch()
    x, y = (jnp.array(array.reshape(-1, *array.shape[2:])) for array in work.data(steps))
    rng = np.random.default_rng(0)

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(state, x, y, rows):
        state, losses = jax.lax.scan(lambda state, at: step(state, x[at], y[at]), state, rows)
        return state, losses.mean()

    def run(count):
        nonlocal state
        start = time.perf_counter()
        for _ in range(count):  # NumPy shuffles much faster than jax.random does
            order = rng.permutation if hasattr(run, "seconds") else np.arange  # as ours does
            state, loss = epoch(state, x, y, order(len(x)).reshape(steps, -1))
        jax.block_until_ready(state)
        run.seconds = (time.perf_counter() - start) / steps
        return loss.item()

    return run


def inference(work):
    model = jax.jit(functools.partial(forward, work, parameters(work)))
    row = jnp.array(work.data()[0][0, :1])

    def run(count):
        for _ in range(count):
            result = model(row).block_until_ready()
        return result.sum().item()

    return run
