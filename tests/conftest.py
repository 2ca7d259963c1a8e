import os
import tempfile

import pytest
import torch

from gpuscan import backends
from gpuscan.backends.cuda import cards

from . import emulator

# Kept between runs, since entries are named by their content; never the user's own cache.
os.environ.setdefault("GPUSCAN_CACHE_DIR", f"{tempfile.gettempdir()}/gpuscan-tests-{os.geteuid()}")
torch.set_num_threads(1)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plan_outlives_its_test():
    """Tests change what plans depend on: the card, the cache and the size classes."""
    yield
    backends.forget_plans()


@pytest.fixture
def size_class(monkeypatch):
    """Gives small tensors the tiles of another size class."""

    def choose(name):
        monkeypatch.setattr(cards, "size_class", lambda elements: name)
        backends.forget_plans()

    return choose


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


def _device_for(name, monkeypatch):
    if name == "emulated":
        emulator.install(monkeypatch)
    return "cuda" if name == "cuda" else "cpu"


@pytest.fixture(params=["emulated", CUDA])
def gpu(request, monkeypatch):
    """A device whose tensors run the GPU kernels."""
    return _device_for(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "emulated", CUDA])
def backend(request, monkeypatch):
    return _device_for(request.param, monkeypatch)
