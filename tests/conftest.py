import contextlib
import os
import tempfile

import pytest
import torch

from gpuscan import backends
from gpuscan.backends import pool
from gpuscan.backends.cuda import arrangements, cards, tiling
from gpuscan.jit import extension
from gpuscan.routing import dispatch

from . import emulator
from .marks import CUDA

# Kept between runs, since entries are named by their content; never the user's own cache.
os.environ.setdefault("GPUSCAN_CACHE_DIR", f"{tempfile.gettempdir()}/gpuscan-tests-{os.geteuid()}")
# So that each test runs the kernels it asks for. test_stalls.py turns it back on.
os.environ["GPUSCAN_NO_BACKGROUND"] = "1"
# Inductor would spend a minute trying out the CPU's vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
torch.set_num_threads(1)


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("markexpr") == "not slow":
        terminalreporter.write_line(
            "Slow tests were left out. `-m slow` runs them, and `-m ''` all."
        )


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
    pool.forget()


@pytest.fixture
def size_class(monkeypatch):
    """Gives small tensors the tiles of another size class."""

    def choose(name):
        monkeypatch.setattr(cards, "size_class", lambda elements: name)
        backends.forget_plans()

    return choose


@pytest.fixture
def arrangement(monkeypatch, size_class):
    """Makes calls use one of the unusual arrangements that `pick` keeps, however slow it is."""

    def choose(pick):
        wanted = []

        def others(problem, usual):
            wanted[:] = pick(arrangements.other_arrangements(problem, usual))
            return wanted

        def wanted_first(choices):
            return sorted(choices, key=lambda each: (each.tiler.way not in wanted, each.cost))

        monkeypatch.setattr(tiling, "other_arrangements", others)
        monkeypatch.setattr(tiling, "_cheapest_first", wanted_first)
        monkeypatch.setattr(tiling, "_NEAR_A_COPY", 0)
        size_class("large")

    return choose


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture
def needs_native_path():
    if obstacle := extension.obstacle():
        pytest.skip(obstacle)


class PythonCalls:
    """Counts the calls that the native path leaves to Python."""

    count = 0

    @contextlib.contextmanager
    def none(self):
        before = self.count
        yield
        assert self.count == before, "the native path declined"


@pytest.fixture
def python_calls(monkeypatch):
    calls, route = PythonCalls(), dispatch._route

    def counted(*arguments):
        calls.count += 1
        return route(*arguments)

    monkeypatch.setattr(dispatch, "_route", counted)
    return calls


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
