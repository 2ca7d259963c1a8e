import os

import pytest

from .random_calls import RandomCall

FIRST = int(os.environ.get("GPUSCAN_TEST_SEED", 0))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + 100))
def test_random_call_matches_the_oracle(backend, seed, size_class):
    if seed % 3:  # every shape of tile, without tensors large enough to earn them
        size_class("large")
    call = RandomCall(seed, backend)
    call.check(call.run())
