"""Random training loops. Each pass runs the same lines, but some of them only now and then."""

import copy
import pickle
import random
from contextlib import contextmanager

import numpy as np

import tinygrad_mlp as tg
from tests import view_programs
from tinygrad_mlp.acceleration import _compile
from tinygrad_mlp.core.modes import active_replayer
from tinygrad_mlp.lazy.replayer import Replayer


@contextmanager
def replaying(patience=0):
    """Replay a block, compiling each stretch once it has run ``patience`` times."""
    replayer = Replayer(_compile, patience)
    replayer.log = {}
    token = active_replayer.set(replayer)
    try:
        yield replayer
    finally:
        active_replayer.reset(token)
    replayer.finish()


class Halved(tg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos() / 2


VALUES = [
    *view_programs.VIEWS,
    *view_programs.COPIES,
    *2 * ["{x}.sin() * {y}.sum()", "({x} + {y}).tanh()", "{x} * (1 + n / 7)", "{x} @ {y}.mT"],
    "{x}.mT.cos()",
    "{x}.mT.cos().reshape(-1)",
    "{x}.softmax(-1)",
    "{x} ** 2 + ({y} * {y} + 1).sum() ** (n / 3)",
    "{x} * m.rand_like({x})",
    "{x} + lent",
    "{x} * lent[n % 3]",
    "{x} + state",
    "{x}[{x} > 0].sum() + {y}",
    "{x}[({y} > 0).sum() % len({x})]",
    "{x}.sin() if {y}.sum() > 0 else {x} * 2",
    "m.where({x} > {y}.mean(), {x}, n)",
    "m.linalg.inv(a @ a.T + m.eye(3))",
    "Halved.apply({x})",
    "m.vmap(m.sin)({x})",
    "m.checkpoint(m.tanh, {x})",
    "m.autograd.grad(({x} * a.sum()).sin().sum(), a, create_graph=True)[0]",
    "m.autograd.grad(({x} * w.sum()).sin().sum(), w, retain_graph=True)[0]",
    "m.autograd.grad(y := ({x} * a.sum()).tanh(), a, m.ones_like(y) * n, create_graph=True)[0]",
    "m.autograd.grad((({x} * w.sum()) * (n // 5 + 2)).pow(3).mean(), w, create_graph=True)[0]",
    "sum(m.autograd.grad([(a @ w).sin()[i], ({x} * w[0]).sum()], [w, a], create_graph=True))",
    "m.autograd.grad((y := {x} * w[1]).cos().sum(), y, create_graph=True)[0]",
    "m.jvp(lambda v: ({x} * v.sum()).sin(), (w,), (w * 2,))[1]",
    "Halved.apply(y := {x} * w[0]) * y + Halved.apply(y)",
    "state[({x} > 0).sum()[None] % 3]",
    "m.distributions.Normal({x}, {y}.sum().sin() + 2).log_prob({x} * 2)",
    "({x} * 2 if n % 3 else {x}.detach() * 2).sin()",
    "m.nn.functional.linear({x}.sum() * a[None], a, w if n % 5 else None)",
    "m.nn.functional.layer_norm({x}.sum().sin() + a * a, [3], w, eps=1 + n // 7)",
    "m.nn.functional.leaky_relu({x} * 2, 0.25, inplace=True)",
    "m.nn.functional.dropout({x} * 2, 0.5)",
    "m.nn.functional.gelu({x} * 1 if n % 4 else {y}.detach() * 1)",
    "m.stack([y := {x}.sin(), y if n % 3 else y * 2])",
    "m.diagonal({x}.sum() * a)",
    "m.sort({x}.sum() + a).values",
    "m.nn.functional.cross_entropy({x}.reshape(1, -1), i.abs()[None])",
]
EFFECTS = [
    *view_programs.WRITES,
    "array[...] = np.cos(array + n)",
    "lent.copy_({x}.detach().sum().sin())",
    "state.mul_(0.5).add_({x}.detach().sum().sin())",
    "state[1:] += {x}.detach().mean()",
    "{x}.numpy()[...] += 1",
    "w.data.mul_(0.99)",
    "with m.no_grad(): y = {x} * 2; y[..., None][0] = n; see(y)",
    "with m.set_grad_enabled(n % 3 > 0): kept.append({x}.sin() * w[0])",
    "w.requires_grad_(False); kept.append((a * w).sum()); w.requires_grad_()",
    "a.data = a.data * 0.99",
    "see({x}.sum().item())",
    "see({x}.tolist())",
    "see({x}.is_contiguous())",
    "see(pickle.loads(pickle.dumps({x})))",
    "see(copy.deepcopy({x}.detach()))",
    "kept.append({x})",
    "kept.append({x}.detach())",
    "{x}.register_hook(lambda g: g * 2)",
    "{x}.register_hook(see)",
    "{x}.retain_grad(); graded.append({x})",
    "({x} * w.sum()).sum().backward(retain_graph=True)",
]
MISTAKES = ["{x}.sin()[m.tensor([0, 99])]", "{x} + m.ones(17, 19)", "raise KeyError"]
MISTAKES += [
    "y = {x}.sin().reshape(-1); y[m.tensor([0, 99])] = w[0]",
    "y = state[(w > -9).long() * 7]; state.add_(w.detach()); state.data.mul_(y); y.tolist()",
]
ENDINGS = [
    "loss.backward(); optimizer.step(); optimizer.zero_grad()",
    "optimizer.zero_grad(); loss.backward(); optimizer.step(); see(a.grad)",
    "see(loss.item()); optimizer.zero_grad(set_to_none=False); loss.backward(); optimizer.step()",
    "loss.backward(); m.nn.utils.clip_grad_norm_([a, w], 1); optimizer.step(); a.grad = None",
    "loss.backward(); a.data.sub_(a.grad, alpha=0.01); a.grad.zero_()",
    "loss.backward()",
    "own.zero_grad(); loss.backward(); own.step()",
    "a.grad, w.grad = m.autograd.grad(loss, [a, w]); optimizer.step()",
]


class Scaled(tg.optim.Optimizer):
    """A user's own rule, which is not elementwise."""

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    def initial_state(self, group):
        return {"step": 0, "trend": 0}

    def update(self, param, grad, state, group):
        state["trend"] += (grad - state["trend"]) / state["step"]
        param -= group["lr"] * state["trend"] / (1 + np.sqrt((grad * grad).sum()))


def story(lines, passes, nudge=0.0):
    """All that the loop shows."""
    tg.manual_seed(0)
    a, w, _, _ = view_programs.inputs(tg)
    a.data *= 1 + nudge
    array, seen, kept, graded = np.linspace(0, 1, 3), [], [], []

    def see(x):
        seen.append(np.array(x.tolist() if isinstance(x, tg.Tensor) else x, float))

    names = dict(m=tg, np=np, a=a, w=w, array=array, lent=tg.from_numpy(array), see=see, kept=kept)
    names |= dict(state=tg.ones(3, dtype=tg.float64), graded=graded, Halved=Halved, copy=copy)
    names |= dict(optimizer=tg.optim.Adam([a, w], 0.01), own=Scaled([a, w], 0.01), pickle=pickle)
    code = compile("\n".join(lines), "<loop>", "exec")
    for n in range(passes):
        try:
            exec(code, names | dict(n=n, i=tg.tensor(n % 2), j=tg.tensor(1)))
        except KeyError:
            see(-1)
    for x in a, w, a.grad, w.grad, array, names["state"], *kept, *[x.grad for x in graded]:
        see(x)
    return seen


def loop(seed, length=10):
    """The lines of a loop that runs in eager mode, and does not blow up rounding errors."""
    rng, lines, count = random.Random(seed), list(view_programs.START), 3
    ending = rng.choice(ENDINGS)

    def whole(lines, count):
        terms = " + ".join(f"(t{k} * {1 + k / 9}).sin().sum()" for k in range(count))
        return [*lines, f"loss = {terms} + (a * w).sum()", ending]

    while len(lines) < length:
        x, y = (f"t{max(rng.randrange(count), rng.randrange(count))}" for _ in "xy")
        kind = rng.choices([VALUES, EFFECTS, MISTAKES], [6, 5, 1])[0]
        line = rng.choice(kind).format(x=x, y=y)
        sometimes = f"if n in {sorted(rng.sample(range(12), 3))}: "
        if kind is VALUES:
            line = f"t{count} = {line}"
        elif kind is MISTAKES:
            line = f"try:\n    {sometimes}{line}\nexcept (IndexError, ValueError):\n    see(-2)"
        elif rng.random() < 0.4 and not line.startswith("with"):
            line = sometimes + line
        try:
            trial = whole([*lines, line], count + (kind is VALUES))
            pairs = zip(story(trial, 12), story(trial, 12, nudge=1e-14), strict=True)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if all(np.allclose(x, y, 1e-10, 1e-10, equal_nan=True) for x, y in pairs):
            lines.append(line)
            count += kind is VALUES
    return whole(lines, count)
