"""The networks of ``networks.py`` in JAX, with ``lax.scan`` for loops. ``p`` holds the weights."""

import jax
import jax.numpy as jnp
from networks import runge_kutta


def linear(p, name, x):
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def layer_norm(p, name, x):
    spread = jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - x.mean(-1, keepdims=True)) * spread * p[f"{name}.weight"] + p[f"{name}.bias"]


def conv(work, p, x):
    x, count = x.transpose(0, 2, 3, 1), len(work.sizes) - 2  # XLA is faster with channels last
    for name in (f"model.{3 * i}" for i in range(count)):
        layout = "NHWC", "OIHW", "NHWC"
        x = jax.lax.conv_general_dilated(x, p[f"{name}.weight"], (1, 1), "SAME", None, None, layout)
        x = jax.nn.relu(x + p[f"{name}.bias"])
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return linear(p, f"model.{3 * count + 1}", x.transpose(0, 3, 1, 2).reshape(len(x), -1))


def transformer(work, p, x):
    x = p["embed.weight"][x]
    for name in (f"blocks.{i}" for i in range(work.depth)):
        mixed = x @ p[f"{name}.self_attn.in_proj_weight"].T + p[f"{name}.self_attn.in_proj_bias"]
        heads = [part.reshape(*x.shape[:2], work.heads, -1) for part in jnp.split(mixed, 3, -1)]
        attended = jax.nn.dot_product_attention(*heads).reshape(x.shape)
        x = layer_norm(p, f"{name}.norm1", x + linear(p, f"{name}.self_attn.out_proj", attended))
        hidden = jax.nn.relu(linear(p, f"{name}.linear1", x))
        x = layer_norm(p, f"{name}.norm2", x + linear(p, f"{name}.linear2", hidden))
    return linear(p, "head", x.mean(1))


def lstm(work, p, x):
    def step(state, from_input):
        h, c = state
        i, f, g, o = jnp.split(from_input + h @ p["cell.weight_hh_l0"].T, 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    bias = p["cell.bias_ih_l0"] + p["cell.bias_hh_l0"]
    inputs = x.swapaxes(0, 1) @ p["cell.weight_ih_l0"].T + bias
    zeros = jnp.zeros((len(x), work.sizes[1]), x.dtype)
    return linear(p, "head", jax.lax.scan(step, (zeros, zeros), inputs)[0][0])


lstm_loop = lstm


def ode(work, p, y):
    def slope(y):
        return linear(p, "slope.2", jnp.tanh(linear(p, "slope.0", y)))

    def step(y, _):
        return runge_kutta(slope, y, 1 / work.length), None

    return jax.lax.scan(step, y, length=work.length)[0]


def recommender(work, p, x):
    both = jnp.concatenate([p["users.weight"][x[:, 0]], p["films.weight"][x[:, 1]]], 1)
    return linear(p, "head.2", jax.nn.relu(linear(p, "head.0", both)))


def residual(work, p, x):
    for name in (f"blocks.{i}" for i in range(work.depth)):
        hidden = linear(p, f"{name}.1", layer_norm(p, f"{name}.0", x))
        x = x + linear(p, f"{name}.3", jax.nn.gelu(hidden, approximate=False))
    return linear(p, "head", x)


def graph(work, p, x):
    sources, targets = work.edges()
    for i in range(work.depth):
        messages = jax.nn.relu(linear(p, f"messages.{i}", x[sources]))
        x = jnp.tanh(linear(p, f"updates.{i}", x) + jax.ops.segment_sum(messages, targets, len(x)))
    return linear(p, "head", x)


def field(work, p, x):
    for i in range(len(work.sizes) - 2):
        x = jnp.sin(linear(p, f"layers.{i}", x))
    return linear(p, "head", x)
