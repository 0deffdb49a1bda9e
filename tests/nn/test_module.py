import contextlib
import copy
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_mlp as tg
from tinygrad_mlp import nn
from tinygrad_mlp.core.modes import current_scope

Pair = namedtuple("Pair", "scale note")


class Net(nn.Module):
    def __init__(self):
        self.stack = [nn.Linear(2, 2), nn.Linear(2, 2, bias=False)]
        self.stack[1].weight = self.stack[0].weight
        self.extras = {"pair": Pair(nn.Parameter([2.0]), "text"), "list": [nn.Parameter([0.5])]}
        self.register_buffer("shift", tg.ones(2))
        self.register_buffer("scratch", tg.zeros(1), persistent=False)
        self.plain = tg.ones(1)

    def forward(self, x, gain=1):
        hidden = self.stack[0](x).tanh() * self.extras["pair"].scale + self.extras["list"][0]
        return (self.stack[1](hidden) + self.shift) * gain


NAMES = ["extras.pair.0", "extras.list.0", "stack.0.weight", "stack.0.bias"]


def values(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


def test_parameters_are_found_everywhere_and_once():
    net = Net()
    assert [name for name, _ in net.named_parameters()] == NAMES
    assert len(list(net.parameters(recurse=False))) == len(list(net.buffers())) == 2
    assert list(net.state_dict()) == [*NAMES[:2], "shift", *NAMES[2:], "stack.1.weight"]
    assert net.get_parameter("stack.1.weight") is net.get_submodule("stack.0").weight
    assert net.get_buffer("shift") is net.shift
    with pytest.raises(AttributeError, match=r"Did you mean 'stack.0.bias'"):
        net.get_parameter("stack.0.bais")


def test_a_module_may_refer_to_its_parent():
    net = Net()
    net.stack[0].owner = net
    net.extras["all"] = net.extras
    assert len(list(net.modules())) == 3 and len(net.state_dict()) == 6
    assert [module.training for module in net.eval().modules()] == [False] * 3
    assert "(owner): ..." in repr(net)


def test_train_respects_an_override():
    class Frozen(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    net = nn.Sequential(Frozen(), nn.Dropout()).train()
    assert [module.training for module in net] == [False, True]
    with pytest.raises(ValueError, match=r"tg\.fit"):
        net.train(np.ones(3))


def test_apply_visits_children_first():
    inner = nn.Sequential(nn.ReLU(), nn.Tanh())
    outer, seen = nn.Sequential(inner, nn.Sigmoid()), []
    assert outer.apply(seen.append) is outer
    assert seen == [*inner, inner, outer[1], outer]


def test_converting_keeps_the_objects_and_the_integers():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    weight = net[0].weight
    net(np.eye(2)).sum().backward()
    assert net.double().cpu().to("cpu")[0].weight is weight
    assert weight.dtype == weight.grad.dtype == net[1].running_var.dtype == np.float64
    assert net[1].num_batches_tracked.dtype == np.int64
    assert net.to(tg.ones(1))(np.eye(2)).dtype == np.float32
    with pytest.raises(ValueError, match="CPU only"):
        net.to("cuda:0")
    with pytest.raises(TypeError, match="floats"):
        net.to(np.int32)


def test_freezing_and_zeroing():
    net = nn.MLP([2, 2, 1], "tanh")
    net[0].requires_grad_(False)
    net([[1, 2]]).sum().backward()
    assert net[0].weight.grad is None and net[2].weight.grad.any()
    net.zero_grad(set_to_none=False)
    assert net[0].weight.grad is None and net[2].weight.grad.tolist() == [[0, 0]]
    net.zero_grad()
    assert net[2].weight.grad is None


def test_hooks():
    layer, seen = nn.Identity(), []
    handles = [
        layer.register_forward_pre_hook(lambda module, args: args[0] + 1),
        layer.register_forward_pre_hook(lambda module, args: seen.append(args)),
        layer.register_forward_hook(lambda module, args, out: out * 10),
        layer.register_forward_hook(lambda module, args, out: seen.append((module, out))),
    ]
    assert layer(1) == 20 and seen == [(2,), (layer, 20)]
    assert nn.Identity()(1) == 1
    for handle in handles:
        handle.remove()
    assert layer(1) == 1


def test_the_scope_is_recorded_and_restored():
    net = nn.MLP([2, 1])
    assert net([[1, 2]]).grad_fn.scope == (net[0], (net, None))
    with pytest.raises(NotImplementedError, match="forward"):
        nn.Module()(1)
    assert current_scope.get() is None


def test_repr():
    net = nn.Sequential({"body": nn.MLP([2, 3], output_activation="relu"), "drop": nn.Dropout()})
    assert repr(net).splitlines() == [
        "Sequential(",
        "  (body): MLP(",
        "    (0): Linear(in_features=2, out_features=3, bias=True)",
        "    (1): ReLU()",
        "  )",
        "  (drop): Dropout(p=0.5)",
        ")",
    ]
    assert repr(nn.Parameter([1.0])) == "Parameter containing:\ntensor([1.], requires_grad=True)"


def test_a_state_dict_shares_memory_and_a_load_copies():
    net, other = Net(), Net()
    net.state_dict()["stack.0.bias"].fill_(7)
    assert other.load_state_dict(net.state_dict()) == ([], [])
    net.state_dict()["stack.0.bias"].fill_(8)
    assert other.stack[0].bias.tolist() == [7, 7] and other.stack[0].bias.requires_grad


def test_loading_may_swap_a_modules_own_tensors():
    layer = nn.LayerNorm(2)
    layer.load_state_dict({"weight": layer.bias.data.numpy(), "bias": layer.weight.data.numpy()})
    assert values(layer) == {"weight": [0, 0], "bias": [1, 1]}


def test_a_failed_load_names_everything_and_changes_nothing():
    net = Net()
    before, state = values(net), Net().state_dict()
    del state["shift"]
    state |= {"extra": 1, "stack.0.bias": np.ones(3), "extras.list.0": "text"}
    with pytest.raises(RuntimeError) as error:
        net.load_state_dict(state)
    for part in "Missing key(s): 'shift'", "'extra'", "(3,), the model (2,)", "'extras.list.0' is":
        assert part in str(error.value)
    assert values(net) == before
    keys = net.load_state_dict({"shift": [3, 4], "extra": 1}, strict=False)
    assert keys.unexpected_keys == ["extra"] and net.shift.tolist() == [3, 4]
    with pytest.raises(TypeError, match=r"tg\.load"):
        net.load_state_dict("model.safetensors")


def test_assignment_loses_no_parameter_or_buffer():
    norm = nn.BatchNorm1d(1)
    with pytest.raises(TypeError, match=r"nn\.Parameter"):
        norm.weight = norm.weight * 2
    norm.running_mean, norm.bias = np.array([5.0]), None
    assert values(norm) == dict(
        weight=[1], running_mean=[5], running_var=[1], num_batches_tracked=0
    )


def test_registering():
    module = nn.Module()
    module.register_parameter("p", nn.Parameter([1.0]))
    assert list(module.state_dict(prefix="a.")) == ["a.p"]
    with pytest.raises(TypeError, match="Parameter"):
        module.register_parameter("q", tg.ones(1))
    with pytest.raises(KeyError, match="dot"):
        module.add_module("a.b", nn.ReLU())


@pytest.mark.parametrize("make", [nn.ModuleList, lambda items: nn.Sequential(*items)])
def test_lists(make):
    a, b, c, d = nn.ReLU(), nn.Tanh(), nn.Linear(1, 1), nn.Sigmoid()
    held = make([a]).append(b).insert(0, c)
    held += [d]
    assert list(held) == [c, a, b, d] and held[-1] is d and type(held[1:]) is type(held)
    assert list(held[1:3].append(c)) == [a, b, c] and list(held + held) == [c, a, b, d] * 2
    assert held.pop(1) is a and len(held) == 3
    held[1] = held[0]
    setattr(held, "0", a)
    assert list(held.state_dict()) == ["1.weight", "1.bias"]
    for wrong, fix in (nn.ReLU, r"ReLU\(\)"), (np.sin, "Lambda"), ([a], "Unpack"):
        with pytest.raises(TypeError, match=fix):
            held.append(wrong)


def test_dicts_and_parameter_lists():
    modules = nn.ModuleDict({"a": nn.Linear(1, 1, bias=False)})
    modules["b"] = nn.ParameterList([[1.0], nn.Parameter([2.0, 3.0])])
    modules.c = nn.ParameterDict({"w": np.ones(2)})
    assert list(modules.state_dict()) == ["a.weight", "b.0", "b.1", "c.w"]
    assert modules.a is modules.pop("a") and list(modules) == ["b", "c"]
    assert repr(modules["b"][:1]) == "ParameterList(0: (1,))"
    assert values(copy.deepcopy(modules)) == values(modules) and modules in {modules}
    with pytest.raises(KeyError, match="dot"):
        modules["x.y"] = nn.ReLU()


X = np.array([[0.3, -1.0], [2.0, 0.5], [-0.4, 0.1]])


def test_functional_call_under_grad_vmap_and_second_order():
    net = Net().double()
    params = {name: p.detach() for name, p in net.named_parameters()}

    def loss(params, x):
        return (tg.functional_call(net, params, (x,), {"gain": 2}) ** 2).sum()

    def flat(tensors):
        return nn.utils.parameters_to_vector(tensors).tolist()

    gradient = tg.grad(loss)(params, X)
    each = tg.vmap(tg.grad(loss), in_axes=(None, 0))(params, X)
    second = tg.grad(lambda p: sum((g**2).sum() for g in tg.grad(loss)(p, X).values()))(params)
    assert all(p.grad is None for p in net.parameters())
    own = list(net.parameters())
    expected = tg.autograd.grad((net(X, gain=2) ** 2).sum(), own, create_graph=True)
    assert_allclose(flat(gradient.values()), flat(expected))
    assert_allclose(flat(g.sum(0) for g in each.values()), flat(expected))
    expected = tg.autograd.grad(sum((g**2).sum() for g in expected), own)
    assert_allclose(flat(second.values()), flat(expected))


def test_functional_call_over_an_ensemble():
    nets = [nn.MLP([2, 3, 1]) for _ in range(3)]
    stacked = {k: tg.stack([net.state_dict()[k] for net in nets]) for k in nets[0].state_dict()}
    outputs = tg.vmap(lambda params: nn.functional_call(nets[0], params, X))(stacked)
    assert_allclose(outputs.tolist(), [net(X).tolist() for net in nets], atol=1e-6)


def test_functional_call_restores_the_module_after_an_exception():
    net = Net()
    before, stack = list(net.parameters()), net.stack
    with pytest.raises(tg.ShapeError):
        nn.functional_call(net, {k: tg.ones(5) for k in [*NAMES, "shift"]}, X)
    assert list(map(id, net.parameters())) == list(map(id, before))
    assert net.stack is stack and net.shift.shape == (2,)


def test_functional_calls_from_several_threads_each_see_their_own_tensors():
    layer = nn.Linear(1, 1, bias=False)
    weight, inside = layer.weight, threading.Barrier(4)

    def wait_for_the_others(module, args):
        with contextlib.suppress(threading.BrokenBarrierError):
            inside.wait(timeout=0.2)

    def call(k):
        model = nn.Sequential(layer)  # only the layer is shared
        return nn.functional_call(model, {"0.weight": [[float(k)]]}, tg.ones(1)).item()

    layer.register_forward_pre_hook(wait_for_the_others)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == [0, 1, 2, 3]
    assert layer.weight is weight


def test_a_plain_call_never_sees_the_tensors_of_another_threads_functional_call():
    class Slow(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter([1.0])

        def forward(self, x):
            before = self.weight
            time.sleep(0.001)
            return x * before * self.weight

    model = nn.Sequential(Slow(), Slow())
    swapped = {"0.weight": [2.0], "1.weight": [3.0]}

    def call(k):
        x = tg.ones(1)
        return (nn.functional_call(model, swapped, x) if k % 3 else model(x)).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(60))) == [1, 36, 36] * 20


def test_threads_inside_one_module_may_each_call_it_with_other_tensors():
    together = threading.Barrier(2)

    class Adapting(nn.Linear):
        def forward(self, x, weight=None):
            if weight is None:
                return super().forward(x)
            together.wait(timeout=30)
            return nn.functional_call(self, {"weight": [[weight]]}, x)

    model = Adapting(1, 1, bias=False)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda k: model(tg.ones(1), k).item(), (1.0, 2.0))) == [1, 2]


def test_functional_calls_nest_and_do_not_hold_up_other_modules():
    together = threading.Barrier(2)

    class Nested(nn.Module):
        def __init__(self):
            self.inner = nn.Linear(1, 1, bias=False)

        def forward(self, x):
            together.wait(timeout=30)
            return nn.functional_call(self.inner, {"weight": [[10.0]]}, x) + self.inner(x)

    def call(k):
        return nn.functional_call(Nested(), {"inner.weight": [[float(k)]]}, tg.ones(1)).item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, (1, 2))) == [11, 12]


def test_functional_call_reaches_parameters_and_buffers_from_within():
    norm, mean, weight = nn.BatchNorm1d(2), tg.zeros(2), tg.ones(2)
    norm.register_forward_hook(lambda module, *_: next(module.parameters()))
    assert nn.functional_call(norm, [{"weight": weight}, {"running_mean": mean}], X) is weight
    assert_allclose(mean.tolist(), 0.1 * X.mean(0), rtol=1e-6)
    assert norm.running_mean.tolist() == [0, 0]


def test_functional_call_checks_names_and_ties():
    net = Net()
    untied = {"stack.0.weight": tg.ones(2, 2), "stack.1.weight": tg.zeros(2, 2)}
    assert nn.functional_call(net, untied, X, tie_weights=False).tolist() == [[1, 1]] * 3
    for given, message in [
        (untied, "are tied"),
        ({"shfit": 1}, "Did you mean 'shift'"),
        ([{"shift": 1}] * 2, "more than one"),
        ({"shift": 1}, "missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            nn.functional_call(net, given, X, strict=True)
