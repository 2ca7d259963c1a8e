"""Marks for single cases of a test."""

import pytest
import torch

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has no trace")


def slow(*values):
    """A case that runs only with `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def quick_and_slow(cases, quick):
    """All the cases of one parameter. Those that are not in `quick` are slow."""
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(case) for case in cases]


def seeds(first, **counts):
    """Cases of (backend, seed). For each backend: how many are quick, and how many there are."""
    return [
        pytest.param(
            backend,
            first + number,
            marks=[pytest.mark.gpu] * (backend == "cuda") + [pytest.mark.slow] * (number >= quick),
        )
        for backend, (quick, count) in counts.items()
        for number in range(count)
    ]
