import pytest
from hypothesis import HealthCheck, settings

import tinygrad_mlp as tg

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    tg.manual_seed(0)
    yield
    tg.set_default_dtype("float32")
