"""Scratch memory is not shared between calls that may overlap."""

import pytest

from tests.marks import slow
from tests.processes import run_python


@pytest.mark.parametrize("strategy", ["two_pass", slow("three_pass"), slow("persistent")])
def test_threads_that_share_a_stream(strategy):
    """Emulated, and in a process of its own, because the fault is a kernel that never ends."""
    script = f"""
        import faulthandler, pytest, torch, gpuscan
        from concurrent.futures import ThreadPoolExecutor
        from tests import emulator
        emulator.install(pytest.MonkeyPatch())
        inputs, config = torch.rand(2, 10_000), gpuscan.Config({strategy!r}, 256)
        expected = [gpuscan.cumsum(x, config=config) for x in inputs]
        def repeat(x, first):
            return all(torch.equal(gpuscan.cumsum(x, config=config), first) for _ in range(50))
        faulthandler.dump_traceback_later(60, exit=True)
        print(list(ThreadPoolExecutor(2).map(repeat, inputs, expected)))
    """
    assert run_python(script).stdout == "[True, True]\n"
