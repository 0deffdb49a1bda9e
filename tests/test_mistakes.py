"""The mistakes that beginners make most: each gets advice, close to the line that made it."""

import traceback
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_mlp as tg
import tinygrad_mlp.nn.functional as F
from tinygrad_mlp import nn, optim

SCRIPT = "beginner.py"
MOST_FRAMES = 8  # of ours, between the user's line and the message

#: The mistake, a script that makes it on its last line, and the advice that it must get.
ERRORS = {
    "matrices that do not fit": ("X @ X", r"\(8, 4\) and \(8, 4\).*try \.T"),
    "shapes that do not broadcast": ("X + y", "unsqueeze"),
    "a reshape that loses elements": ("X.view(3, 3)", "same 32 elements"),
    "cat without a list": ("tg.cat(X, X)", r"cat\(\[a, b\]\)"),
    "layers that do not meet": ("nn.Linear(7, 3)(model(X))", "Set in_features=3"),
    "samples in columns": ("model(X.T)", r"pass x\.T"),
    "images not flattened": ("model(X.view(8, 2, 2))", r"nn\.Flatten"),
    "one feature as a vector": ("nn.Linear(1, 3)(X[:, 0])", r"reshape\(-1, 1\)"),
    "channels last": ("nn.Conv2d(3, 2, 3)(tg.randn(2, 9, 9, 3))", "permute"),
    "a branch on a whole tensor": ("if X > 0: pass", r"\.any\(\)"),
    "backward on a non-scalar": ("model(X).backward()", r"\.sum\(\) or \.mean\(\)"),
    "no requires_grad": ("X.sum().backward()", "requires_grad=True"),
    "a loss under no_grad": ("with tg.no_grad(): out = loss()\nout.backward()", "no_grad"),
    "argmax before the loss": ("F.mse_loss(model(X).argmax(1), y).backward()", "argmax"),
    "an integer tensor": ("tg.tensor([1, 2], requires_grad=True)", r"1\.0 rather than 1"),
    "an update outside no_grad": ("w -= 0.1", r"with no_grad\(\)"),
    "an array from a graph": ("np.array(model(X))", r"\.detach\(\)"),
    "a released graph": (
        "old = loss()\nold.backward()\nloss().backward()\nold.backward()",
        "Compute it again",
    ),
    "the model given to the optimiser": ("optim.SGD(model)", r"model\.parameters\(\)"),
    "parameters not called": ("optim.SGD(model.parameters)", r"model\.parameters\(\)"),
    "parameters read twice": ("p = model.parameters()\nlist(p)\noptim.SGD(p)", "only once"),
    "two models' parameters": ("optim.SGD([model.parameters()] * 2)", r"\*a\.parameters"),
    "a plain tensor as a weight": (
        "net = nn.Module()\nnet.w = w\noptim.SGD(net.parameters())",
        r"nn\.Parameter",
    ),
    "a scaled weight, no longer a leaf": ("optim.SGD([w * 0.01])", r"detach\(\)\.requires_grad_"),
    "labels from 1": ("F.cross_entropy(model(X), y + 1)", "Count from 0"),
    "labels as text": ("F.cross_entropy(model(X), ['cat'] * 8)", "Encode it"),
    "a small vocabulary": ("nn.Embedding(2, 5)(y)", "size 3"),
    "output and labels swapped": ("F.cross_entropy(y, model(X))", "output comes first"),
    "squared error against labels": ("F.mse_loss(model(X), y)", "use cross_entropy"),
    "logits for probabilities": ("F.binary_cross_entropy(X, X > 0)", "with_logits"),
    "a loss class called on data": ("nn.MSELoss(model(X), y)", r"MSELoss\(\)\(output, target\)"),
    "a weighted one likewise": ("nn.CrossEntropyLoss(model(X), y)", r"Loss\(\)\(output, target\)"),
    "a layer class called on data": ("nn.ReLU(X)", r"ReLU\(\)\(x\)"),
    "one with no settings likewise": ("nn.Sigmoid(X)", r"Sigmoid\(\)\(x\)"),
    "one with settings likewise": ("nn.Softmax(X)", r"Softmax\(\)\(x\)"),
    "a class in Sequential": ("nn.Sequential(nn.ReLU)", r"instance: ReLU\(\)"),
    "a list in Sequential": ("nn.Sequential([nn.ReLU()])", "Unpack"),
    "a misspelt activation": ("nn.MLP([4, 8, 3], activation='rleu')", "Did you mean 'relu'"),
    "sizes without a list": ("nn.MLP(4, 8, 3)", r"MLP\(\[784"),
    "a layer from the top level": ("tg.Linear(4, 3)", r"tg\.nn\.Linear"),
    "an optimiser from the top level": ("tg.Adam", r"tg\.optim\.Adam"),
    "no forward": ("nn.Module()(X)", r"needs a forward\(\)"),
    "no return in forward": ("F.cross_entropy(nn.Lambda(lambda x: None)(X), y)", "lack a return"),
    "batch statistics of one row": ("nn.BatchNorm1d(4)(X[:1])", r"model\.eval\(\)"),
    "dropout in per cent": ("nn.Dropout(50)", "from 0 to 1"),
    "saving the model itself": ("tg.save(model, 'model.safetensors')", r"state_dict\(\)"),
    "loading a path": ("model.load_state_dict('model.safetensors')", r"tg\.load"),
    "fit with the wrong width": ("tg.fit(model, X[:, :3], y, **job)", "Set in_features=3"),
    "fit with labels from 1": ("tg.fit(model, X, y + 1, **job)", "row 2.*Count from 0"),
    "fit with an old optimiser": (
        "tg.fit(nn.MLP([4, 3]), X, y, optimizer=opt, **job)",
        "earlier model",
    ),
    "a result given to gradcheck": ("tg.gradcheck(loss(), (X,))", "rather than its result"),
}

WARNINGS = {
    "no zero_grad": ("for _ in range(3):\n loss().backward()\n opt.step()", r"Call zero_grad\(\)"),
    "zero_grad before step": ("loss().backward()\nopt.zero_grad()\nopt.step()", "The order is"),
    "no backward": ("opt.zero_grad()\nloss()\nopt.step()", "The order is"),
    "an optimiser of another model": (
        "opt.zero_grad()\nnn.Linear(4, 1)(X).sum().backward()\nopt.step()",
        "this very model",
    ),
    "a stale graph": (
        "out = loss()\nout.backward()\nopt.step()\nout.backward()",
        "forward pass inside the loop",
    ),
    "a state that is not detached": (
        "h = model(X)\nh.sum().backward()\nopt.step()\n(h + model(X)).sum().backward()",
        r"detach\(\)",
    ),
    "a weight rebound by its update": ("w = w - 0.1\nw.sum().backward()\nw.grad", "in place"),
    "softmax before cross-entropy": ("F.cross_entropy(model(X).softmax(1), y)", "the logits"),
    "softmax before nll_loss": ("nn.NLLLoss()(model(X).softmax(1), y)", "Use log_softmax"),
    "sigmoid before the logit loss": (
        "nn.BCEWithLogitsLoss()(model(X).sigmoid()[:, 0], y > 0)",
        "remove the sigmoid",
    ),
    "softmax in a compiled fit": (
        "tg.fit(nn.MLP([4, 3], output_activation='softmax'), X, y, compile=True, **job)",
        "remove the softmax",
    ),
}

#: Right code that looks much like one of the mistakes.
INNOCENT = {
    "zero_grad last": "for _ in range(3): loss().backward(); opt.step(); opt.zero_grad()",
    "the model's zero_grad": "for _ in range(3): model.zero_grad(); loss().backward(); opt.step()",
    "zeroing in place": "for _ in range(3): opt.zero_grad(False); loss().backward(); opt.step()",
    "accumulation": "for _ in range(3): loss().backward(); loss().backward(); opt.step(); "
    "opt.zero_grad(False)",
    "a second loss after the step, as in a GAN": "for keep in (True, False) * 2: "
    "opt.zero_grad(keep); loss().backward(); opt.step(); loss().backward()",
    "backward twice": "out = loss(); out.backward(); out.backward(); opt.step()",
    "a retained graph": "out = loss(); out.backward(retain_graph=True); opt.step(); out.backward()",
    "a schedule on its own": "s = optim.lr_scheduler.StepLR(opt, 1); opt.step(); s.step()",
    "a log": "log = np.zeros(2)\nfor i in 0, 1: out = loss(); log[i] = out; out.backward()",
    "a loss for a schedule": "s = optim.lr_scheduler.ReduceLROnPlateau(opt)\n"
    "done = s.step(loss()); loss().backward()",
    "a frozen model": "model.requires_grad_(False); opt.zero_grad(); opt.step()",
    "a retained gradient": "h = w * 2; h.retain_grad(); assert h.grad is None",
    "a layer of one's own that is made from a tensor": "class Scaled(nn.Tanh):\n"
    " def __init__(self, scale): self.scale = scale\nScaled(X)",
    "a softmax further in": "F.cross_entropy(model(X.requires_grad_().softmax(1)), y)",
    "the log of a softmax": "F.nll_loss(model(X).softmax(1).log(), y)",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a script in which a model, its optimiser and some data are ready."""
    monkeypatch.chdir(tmp_path)
    model, X, y = nn.MLP([4, 8, 3]), tg.randn(8, 4), tg.arange(8) % 3
    ready = SimpleNamespace(np=np, tg=tg, nn=nn, F=F, optim=optim, model=model, X=X, y=y)
    ready.opt = optim.SGD(model.parameters(), lr=0.1)
    ready.w = tg.randn(3, requires_grad=True)
    ready.loss = lambda: F.cross_entropy(model(X), y)
    ready.job = {"loss": F.cross_entropy, "progress": False}
    return lambda script: exec(compile(script, SCRIPT, "exec"), vars(ready))


@pytest.mark.parametrize(("script", "advice"), ERRORS.values(), ids=ERRORS)
def test_an_error_gives_advice_near_the_users_line(run, script, advice):
    with pytest.raises(Exception, match=advice) as caught:
        run(script)
    frames = traceback.extract_tb(caught.value.__traceback__)
    theirs = max(i for i, frame in enumerate(frames) if frame.filename == SCRIPT)
    assert frames[theirs].lineno == len(script.splitlines())
    assert len(frames[theirs + 1 :]) <= MOST_FRAMES


@pytest.mark.parametrize(("script", "advice"), WARNINGS.values(), ids=WARNINGS)
def test_a_silent_mistake_warns_at_the_users_line(run, script, advice):
    with pytest.warns(UserWarning, match=advice) as caught:
        run(script)
    assert {(w.filename, w.lineno) for w in caught} == {(SCRIPT, len(script.splitlines()))}


@pytest.mark.parametrize("script", INNOCENT.values(), ids=INNOCENT)
def test_right_code_gets_no_warning(run, script):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run(script)
    assert [str(w.message) for w in caught] == []


def test_fit_keeps_the_frames_of_a_users_own_forward(run):
    script = "net = nn.Sequential(model, nn.Lambda(lambda h: h @ h))\ntg.fit(net, X, y, **job)"
    with pytest.raises(tg.ShapeError) as caught:
        run(script)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert [frame.lineno for frame in frames if frame.filename == SCRIPT] == [2, 1]
