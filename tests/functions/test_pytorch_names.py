"""The small names that PyTorch scripts use on their first lines."""

import importlib
import pickle
import sys

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.autograd import Variable
from tinygrad_mlp.functions import conversion


def test_a_gpu_can_be_named_but_not_used():
    gpu = tg.device("cuda", 1)
    assert (gpu.type, gpu.index, tg.device(0), tg.device(gpu)) == ("cuda", 1, "cuda:0", gpu)
    assert isinstance(tg.ones(1).device, tg.device) and tg.device("cpu").index is None
    assert pickle.loads(pickle.dumps(gpu)).index == 1
    uses = [tg.ones(1).to, nn.Linear(1, 1).to, tg.set_default_device, tg.device.__enter__]
    makers = [tg.as_tensor, tg.Tensor, tg.FloatTensor, tg.ones(1).new, tg.zeros, tg.randperm]
    for use in uses + [lambda device, make=make: make(2, device=device) for make in makers]:
        use(tg.get_default_device())
        with pytest.raises(ValueError, match="CPU only"):
            use(gpu)
    with pytest.raises(ValueError, match="such as"):
        tg.device("gpu")


@pytest.mark.parametrize(("dtype", "name"), [(tg.bfloat16, "bfloat16"), (tg.cfloat, "(?i)complex")])
def test_a_dtype_that_we_lack_can_be_named_but_not_used(dtype, name):
    assert tg.ones(1).dtype != dtype
    for use in tg.ones(1).to, nn.Linear(1, 1).to, lambda dtype: tg.zeros(1, dtype=dtype):
        with pytest.raises(TypeError, match=name):
            use(dtype)


def test_a_search_for_a_gpu_finds_none():
    cudnn = importlib.import_module("tinygrad_mlp.backends.cudnn")
    places = tg.cuda, tg.accelerator, cudnn, tg.backends.mps, tg.mps, tg.xpu, tg.distributed
    assert not any(place.is_available() for place in places)
    assert (tg.cuda.device_count(), tg.accelerator.current_accelerator()) == (0, None)


def test_mixed_precision_for_a_gpu_changes_nothing():
    w = nn.Parameter([1.0])
    optimizer, scaler = optim.SGD([w], lr=0.25), tg.cuda.amp.GradScaler()
    with tg.autocast("cuda", tg.float16), tg.cuda.amp.autocast(), tg.autocast("cpu", enabled=False):
        loss = (w * w).sum()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert (w.item(), loss.dtype, scaler.get_scale()) == (0.5, tg.float32, 1)
    with pytest.raises(NotImplementedError, match="enabled=False"):
        tg.autocast("cpu")


def test_a_step_that_asks_about_mixed_precision_hears_that_it_is_off_and_stays_pure():
    def double(x):
        is_on = tg.is_autocast_enabled() or tg.is_autocast_cpu_enabled() or tg.is_anomaly_enabled()
        return x.half() if is_on else x * 2

    with tg.autocast("cuda"):
        assert not tg.is_autocast_enabled("cuda")
    assert tg.compile(double, strict="pure")(tg.ones(1)).tolist() == [2]


def test_a_function_that_is_marked_for_mixed_precision_keeps_its_dtypes():
    class Triple(tg.autograd.Function):
        @staticmethod
        @tg.amp.custom_fwd(device_type="cuda", cast_inputs=tg.float16)
        def forward(ctx, x):
            return 3 * x

        @staticmethod
        @tg.cuda.amp.custom_bwd
        def backward(ctx, g):
            return 3 * g

    x = tg.ones(1, requires_grad=True)
    y = Triple.apply(x)
    y.backward()
    assert (y.dtype, x.grad.item()) == (x.dtype, 3)


def test_a_variable_is_a_new_leaf_on_the_same_memory():
    data = tg.ones(2, requires_grad=True) * 2
    x = Variable(data, requires_grad=True)
    assert type(x) is tg.Tensor and isinstance(data, Variable) and not isinstance(1, Variable)
    assert x.is_leaf and x.requires_grad and not Variable(data).requires_grad
    x.data.fill_(5)
    assert data.tolist() == [5, 5]
    with pytest.raises(TypeError, match="needs a Tensor"):
        Variable(np.ones(2))


def test_a_shape_gives_sizes_and_a_tuple_values():
    shape = tg.ones(2, 3).shape
    assert (tg.Tensor(shape).shape, tg.Tensor((2, 3)).shape) == ((2, 3), (2,))
    assert type(pickle.loads(pickle.dumps((1,) + shape))) is tg.Size  # noqa: RUF005


def test_old_style_noise_compiles():
    def noisy(x):
        like = tg.FloatTensor(x.size()).normal_() + x.data.new(x.shape).uniform_()
        return x + Variable(like).unsqueeze_(0) * isinstance(x, tg.FloatTensor)

    def run(function):
        tg.manual_seed(1)
        return [function(tg.ones(2, 3)).tolist() for _ in range(3)]

    np.testing.assert_allclose(run(tg.compile(noisy, strict="pure")), run(noisy), atol=1e-5)


def test_the_default_tensor_type():
    tg.set_default_tensor_type("torch.DoubleTensor")
    assert tg.ones(1).dtype == tg.ones(1).long().type(tg.Tensor).dtype == tg.float64
    tg.set_default_tensor_type(tg.FloatTensor)
    assert tg.ones(1).type() == "torch.FloatTensor"


def test_a_shape_changed_in_place_keeps_the_memory():
    whole = tg.zeros(2, 2)
    row = whole[0]
    row.unsqueeze_(1).fill_(1)
    assert (row.shape, whole.tolist()) == ((2, 1), [[1, 1], [0, 0]])
    assert row.resize_(3).tolist() == [1, 1, 0]
    with pytest.raises(RuntimeError, match="leaf"):
        tg.ones(2, requires_grad=True).unsqueeze_(0)


def test_views_show_whose_memory_they_share():
    x = tg.arange(4).reshape(2, 2)
    assert x.T.storage().tolist() == x[1].storage().tolist() == [0, 1, 2, 3]
    assert x.data_ptr() == x.T.data_ptr() == x[1].data_ptr() - 16 != x.clone().data_ptr()


def test_a_byte_index_that_could_be_a_mask_is_refused():
    x, mask = tg.arange(3), tg.ByteTensor([1, 0, 1])
    assert (x[mask[:2]].tolist(), x[mask * 2].tolist()) == ([1, 0], [2, 0, 2])
    for use in lambda: x[mask], lambda: x.__setitem__((mask, ...), 5):
        with pytest.raises(IndexError, match=r"\.bool\(\) or \.long"):
            use()


def test_the_rarer_draws():
    x = tg.zeros(20_000)
    assert x.log_normal_(1, 0.5).log().std().item() == pytest.approx(0.5, abs=0.02)
    assert x.cauchy_(1, 2).quantile(0.75).item() == pytest.approx(3, abs=0.15)
    assert (x.geometric_(0.25).mean().item(), x.min().item()) == pytest.approx((4, 1), abs=0.1)
    assert x.bernoulli(0.2).mean().item() == pytest.approx(0.2, abs=0.02)
    assert x.byte().random_().unique().tolist() == list(range(256))


def test_as_strided_stays_within_the_tensor():
    for part in tg.ones(4)[:2], tg.ones(6)[::2]:
        with pytest.raises(IndexError, match="outside"):
            part.as_strided((3,), (1,))


def test_a_required_setting():
    with pytest.raises(ValueError, match="needs a value for 'lr'"):
        optim.Optimizer([nn.Parameter([1.0])], {"lr": optim.optimizer.required})


def test_the_options_of_torch_compile():
    assert tg.compile(mode="reduce-overhead", fullgraph=True)(tg.exp)(tg.zeros(1)).item() == 1
    assert tg.compile(tg.exp, disable=True) is tg.exp
    with pytest.raises(TypeError, match="'stric'"):
        tg.compile(tg.exp, stric=True)


def test_a_backward_that_is_once_differentiable():
    class Square(tg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @tg.autograd.function.once_differentiable
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0]

    x = tg.tensor(3.0, requires_grad=True)
    (slope,) = tg.autograd.grad(Square.apply(x), x, create_graph=True)
    assert slope.item() == 6
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        (slope * x).backward()


def test_trees():
    pytree, nested = tg.utils._pytree, {"a": (1, 2), "b": [3]}
    leaves, form = pytree.tree_flatten(nested)
    assert leaves == [1, 2, 3] and pytree.tree_unflatten(leaves, form) == nested
    assert pytree.tree_map(pow, nested, nested) == {"a": (1, 4), "b": [27]}
    assert tg.functional.F is nn.functional


def test_torchscript_is_off():
    for decorate in tg.jit.script, tg.jit.unused, tg.jit.ignore, tg.jit.ignore(drop=True):
        assert decorate(tg.relu) is tg.relu and not tg.jit.is_scripting()


def test_a_forked_stream_is_put_back():
    with tg.random.fork_rng():
        inside = tg.rand(2)
    assert tg.equal(inside, tg.rand(2))


def test_print_options(monkeypatch):
    monkeypatch.setitem(conversion.print_options, "precision", 4)
    monkeypatch.setitem(conversion.print_options, "suppress_small", None)
    tg.set_printoptions(precision=2, sci_mode=False)
    assert repr(tg.tensor([1e-6, 1 / 3])) == "tensor([0.  , 0.33])"


def test_anomaly_detection_points_to_explain():
    with pytest.warns(UserWarning, match="tg.explain"), tg.autograd.detect_anomaly():
        pass


@pytest.mark.parametrize("other", [tg.tensor([1.001]), tg.ones(1, 1), tg.ones(1).double(), []])
def test_assert_close(other):
    tg.testing.assert_close({"x": tg.ones(1, requires_grad=True)}, {"x": tg.ones(1) + 1e-6})
    with pytest.raises(AssertionError):
        tg.testing.assert_close(tg.ones(1), other)


def test_checkpoint_by_pytorch_s_path():
    x = tg.tensor(2.0, requires_grad=True)
    tg.utils.checkpoint.checkpoint(tg.square, x, use_reentrant=True).backward()
    assert x.grad.item() == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tg.ones(3).masked_scatter(tg.ones(3).bool(), tg.ones(2)), "an element of source"),
        (lambda: tg.ones(3).unfold(0, 4, 1), "do not fit"),
        (lambda: tg.ones(3).as_strided((2,), (1, 1)), "a stride for each"),
        (lambda: tg.ones(3).hsplit(2), "equal parts"),
        (lambda: tg.searchsorted(tg.ones(2, 3), tg.ones(3, 1)), "a row for each"),
        (lambda: tg.searchsorted(tg.ones(2), 1, side="left", right=True), "must agree"),
        (lambda: tg.ones(2, 2, 2).cov(), "a row for each variable"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_in_a_program_for_pytorch_constructors_take_arrays_as_it_does(monkeypatch):
    values, counts = np.ones(2, np.float32), np.arange(2)
    tg.Tensor(values).zero_(), tg.FloatTensor(values).zero_()
    assert values.all() and tg.Tensor(counts).dtype == counts.dtype
    monkeypatch.setitem(sys.modules, "torch", tg)
    for make in tg.Tensor, tg.FloatTensor, tg.ones(1).new:
        make(values).mul_(2), make(np.broadcast_to(values, 2)).zero_()
        assert make(counts).fill_(0.5).tolist() == [0.5, 0.5]
    assert (values.tolist(), counts.tolist()) == ([8, 8], [0, 1])


def test_in_a_program_for_pytorch_parameters_become_views_of_a_vector(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", tg)
    layer, vector = tg.nn.Linear(2, 1), tg.zeros(3)
    optimizer = tg.optim.SGD(layer.parameters(), lr=1)
    for _ in range(4):
        tg.nn.utils.vector_to_parameters(vector, layer.parameters())
        vector += 1
        optimizer.zero_grad()
        layer(tg.tensor([2.0, 3.0])).backward()
        optimizer.step()
    assert vector.tolist() == [*layer.weight[0].tolist(), layer.bias.item()] == [-4, -8, 0]


def test_in_a_program_for_pytorch_floats_are_collated_whole(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", tg)
    seconds = [1.7e9 + 1, 1.7e9 + 2]
    assert next(iter(tg.DataLoader(seconds, 2))).tolist() == seconds


def test_in_a_program_for_pytorch_axis_is_dim(monkeypatch):
    x = tg.tensor([[1.0, 5.0], [3.0, 2.0]])
    assert x.max(axis=1)[0] == 5
    monkeypatch.setitem(sys.modules, "torch", tg)
    assert [part.tolist() for part in x.max(axis=1)] == [[5, 3], [1, 0]]
    assert tg.min(x, axis=0).values.tolist() == np.min(x, axis=0).tolist() == [1, 2]


@pytest.mark.parametrize("count", [5, 500])
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_of_few_values_and_of_many(count, side):
    edges, values = np.repeat(np.arange(20.0), 3), np.append(np.arange(-1, count) % 23 - 1, np.nan)
    found = tg.searchsorted(tg.tensor(edges), tg.tensor(values), side=side)
    assert found.tolist() == np.searchsorted(edges, values, side).tolist()


def test_in_a_program_for_pytorch_one_triangle_of_a_symmetric_matrix_is_enough(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", tg)
    lower = tg.tensor([[4.0, 0.0], [2.0, 5.0]], requires_grad=True)
    assert tg.linalg.cholesky(lower).tolist() == [[2, 0], [1, 2]]
    assert tg.linalg.cholesky_ex(lower.T, upper=True).L.tolist() == [[2, 1], [0, 2]]
    assert tg.allclose(tg.linalg.pinv(lower, hermitian=True) * 16, tg.tensor([[5.0, -2], [-2, 4]]))
    tg.linalg.eigvalsh(lower).prod().backward()
    assert tg.allclose(lower.grad, tg.tensor([[5.0, -2.0], [-2.0, 4.0]]))


@pytest.mark.parametrize("as_torch", [False, True])
def test_no_dims_are_all_dims_only_to_a_program_for_pytorch(as_torch, monkeypatch):
    if as_torch:
        monkeypatch.setitem(sys.modules, "torch", tg)
    x = tg.arange(1.0, 7).reshape(2, 3)
    norms = [lambda x, dim, p=p: x.norm(p, dim) for p in (1, 2, 3, np.inf)]
    for reduce in tg.sum, tg.mean, tg.nansum, tg.nanmean, *norms:
        assert tg.allclose(reduce(x, ()), reduce(x, None) if as_torch else x)
    for reduce in tg.var, tg.std, tg.count_nonzero:
        assert reduce(x, []).shape == (() if as_torch else (2, 3))
    assert x.amax(()) == 6 and x.any(()).shape == x.all(()).shape == (2, 3)
    for reduce in np.sum, np.mean, np.max, np.min, np.var, np.ptp, np.add.reduce:
        assert reduce(x, axis=()).tolist() == reduce(x.numpy(), axis=()).tolist()
