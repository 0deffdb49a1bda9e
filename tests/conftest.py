import functools
import math
import os
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import tinygrad_mlp as tg
from tinygrad_mlp import acceleration
from tinygrad_mlp.lazy.replayer import Replayer
from tinygrad_mlp.support import progress

progress.DELAY_SECONDS = math.inf  # or what a test prints would depend on the machine's speed

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules happen to be loaded, and so what
# it draws would depend on the order of the tests. It has no setting for that.
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants


def pytest_configure(config):
    """Keep off the user's cache of object code. Workers and subprocesses inherit this one."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["TINYGRAD_MLP_CACHE"] = folder.name


def pytest_addoption(parser):
    parser.addoption("--accelerate", action="store_true", help="run each test under replay")


@pytest.fixture(autouse=True)
def accelerated(request, monkeypatch):
    """With ``--accelerate``, even a stretch that has never been seen before runs natively."""
    if wanted := request.config.getoption("accelerate"):
        monkeypatch.setattr(acceleration._own, "replayer", Replayer(acceleration._compile, 0))
        monkeypatch.setattr("tinygrad_mlp.lazy.replayer.MAX_LENGTH", 400)  # so that cuts are tried
        monkeypatch.setattr("tinygrad_mlp.core.mutation.SMALL", 256)  # and both kinds of write
    with tg.accelerate(wanted):  # which also undoes a test's own call
        yield


@pytest.fixture(autouse=True)
def seeded(request):
    """What a test draws must not depend on which tests ran before it."""
    tg.manual_seed(0)
    for shared in vars(request.module).values():
        if isinstance(shared, np.random.Generator):
            shared.bit_generator.state = np.random.default_rng(1).bit_generator.state
    yield
    tg.set_default_dtype("float32")


@pytest.fixture
def pure_steps(monkeypatch):
    """Have ``fit`` raise if it would replay its step."""
    monkeypatch.setattr(tg.compiler, "compile", functools.partial(tg.compile, strict="pure"))
