import os
import random

import pytest

from gpuscan.backends import devices
from gpuscan.caches import CACHES
from gpuscan.jit import extension
from tests.marks import seeds
from tests.planning import CPU
from tests.random_calls import RandomCall

FIRST = int(os.environ.get("GPUSCAN_TEST_SEED", 0))


@pytest.mark.parametrize(
    ("backend", "seed"),
    seeds(FIRST, cpu=(5, 70), emulated=(5, 70), cuda=(10, 100)),
    indirect=["backend"],
)
def test_random_call_matches_the_oracle(backend, seed, size_class, arrangement, python_calls):
    # Every shape of tile, without tensors large enough to earn them.
    if seed % 3 == 1:
        size_class("large")
    elif seed % 3 == 2:
        arrangement(lambda views: random.Random(seed).sample(views, len(views))[:1])
    call = RandomCall(seed, backend)
    call.check(call.run())
    call.check(call.run())
    # The second time is the native path's, unless Python has more to do than one launch.
    checks_offsets = (
        "offsets" in call.options and devices.backend_for(call.inputs[-1].device) == CPU
    )
    is_one_launch = len(CACHES.runners) == 1 and not checks_offsets
    assert python_calls.count == (1 if is_one_launch and not extension.obstacle() else 2)
