import contextlib
import os
import tempfile

import pytest
import torch

from gpuscan.backends import size_classes
from gpuscan.backends.cuda import arrangements, tiling, walks
from gpuscan.backends.cuda.layouts import with_best_accesses
from gpuscan.backends.cuda.tiler import Tiler
from gpuscan.caches import CACHES
from gpuscan.config import Config
from gpuscan.jit import BuildError, extension, toolchain
from gpuscan.routing import dispatch

from . import emulator
from .marks import CUDA

# Kept between runs, since entries are named by their content; never the user's own cache.
os.environ.setdefault("GPUSCAN_CACHE_DIR", f"{tempfile.gettempdir()}/gpuscan-tests-{os.geteuid()}")
# So that each test runs the kernels it asks for. test_fallbacks.py turns it back on.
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
    CACHES.forget_kernels()


@pytest.fixture
def size_class(monkeypatch):
    """Gives small tensors the tiles of another size class."""

    def choose(name):
        monkeypatch.setattr(size_classes, "of_count", lambda count: name)
        CACHES.forget_plans()

    return choose


@pytest.fixture
def arrangement(monkeypatch, size_class):
    """Makes calls use the first of the other arrangements that `pick` keeps, however slow it is."""

    def choose(pick):
        search = tiling.choose

        def one_of_them(problem, view, card):
            default = with_best_accesses(problem, view)
            for other in pick(list(arrangements.alternatives(problem, default).values())):
                with contextlib.suppress(ValueError):  # the block_size asked for does not fit
                    for candidate in Tiler(problem, other, card, tuned=Config()).of_default_size():
                        return other, candidate.tiling
            return search(problem, view, card)

        monkeypatch.setattr(tiling, "choose", one_of_them)
        monkeypatch.setattr(walks, "is_suitable", lambda problem, view: False)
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
    calls, route = PythonCalls(), dispatch.route

    def counted(*arguments, **options):
        calls.count += 1
        return route(*arguments, **options)

    monkeypatch.setattr(dispatch, "route", counted)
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


@pytest.fixture
def nvcc():
    try:
        return toolchain.find_toolkit(120).home / "bin" / "nvcc"
    except BuildError as error:
        pytest.skip(str(error))
