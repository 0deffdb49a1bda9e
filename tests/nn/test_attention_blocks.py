"""Eager attention runs on blocks of scores, and long sequences do not keep them."""

import tracemalloc

import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp.nn.functional import attention


def derivatives(shapes, mask, **options):
    """The result, its gradients, and their own."""
    tg.manual_seed(0)
    tensors = [tg.randn(shape, dtype=tg.float64, requires_grad=True) for shape in shapes]
    if mask == "added":
        tensors.append(tg.randn(3, 5, 7, dtype=tg.float64, requires_grad=True))
    elif mask:
        options["attn_mask"] = tg.rand(mask) > 0.6
    out = F.scaled_dot_product_attention(*tensors, **options)
    slopes = tg.autograd.grad(out.sin().sum(), tensors, create_graph=True)
    return out, *slopes, *tg.autograd.grad(sum((g * g).sum() for g in slopes), tensors)


@pytest.mark.parametrize(("most", "long"), [(15, 1), (3, 100), (80, 1)])
@pytest.mark.parametrize(
    ("shapes", "mask", "options"),
    [
        ([(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 2)], "added", {"dropout_p": 0.3}),
        ([(7, 4), (7, 4), (2, 7, 7)], None, {"is_causal": True}),
        ([(1, 5, 4), (2, 1, 7, 4), (7, 3)], (2, 3, 1, 7), {"scale": 2.0}),
    ],
)
def test_blocks_change_nothing(shapes, mask, options, most, long, monkeypatch):
    wanted = derivatives(shapes, mask, **options)
    monkeypatch.setattr(attention, "MOST_SCORES", most)
    monkeypatch.setattr(attention, "LONG", long)
    assert all(map(tg.allclose, derivatives(shapes, mask, **options), wanted))


@pytest.mark.slow
@pytest.mark.parametrize("long", [1, 100])
def test_blocks_are_checked_drawn_and_compiled(long, monkeypatch):
    def loss(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).sin().sum().named("total")

    monkeypatch.setattr(attention, "MOST_SCORES", 15)
    monkeypatch.setattr(attention, "LONG", long)
    x = tg.randn(2, 5, 3, dtype=tg.float64, requires_grad=True)
    assert tg.gradcheck(loss, x).verdict == "ok"
    (total := loss(x)).backward()
    assert "total" in tg.draw(total).text()
    compiled = tg.compile(tg.grad(loss), strict=True)
    assert all(tg.allclose(compiled(x.detach()), x.grad) for _ in range(3))


def test_memory_grows_with_the_length(monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 1 << 16)
    layer, x = tg.nn.MultiheadAttention(4, 1), tg.randn(attention.LONG, 1, 4)
    with tg.accelerate(False):
        layer(x, x, x, need_weights=False)  # which imports what it needs
        tracemalloc.start()
        try:
            layer(x, x, x, need_weights=False, is_causal=True)[0].sum().backward()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 4 * attention.LONG**2  # the bytes of one array of all the scores
