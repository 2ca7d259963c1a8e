"""Which steps keep a wide dim as a dim, and the limits of those that do and do not."""

import pickle

import pytest
import torch

import gpuscan
from gpuscan.calls.problem import describe
from tests.planning import CPU, H100, calls_made
from tests.python_loop import RECURRENCES, inputs_of, recurrence


def calls_of(loop, inputs):
    """The forward loop's, and the backward loop's."""
    leaves = [x.to("meta").requires_grad_() for x in inputs]
    calls = calls_made(lambda: gpuscan.scan(leaves, loop, 1).sum().backward())
    return [call for call in calls if describe(*call).formula.body]


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_kernel_s_text_does_not_grow_with_the_width(name):
    def lines(width):
        calls = calls_of(recurrence(name, width).loop(), inputs_of(name, width, (2, 50, 64)))
        kernels = [backend.plan(*call).kernel for call in calls for backend in (CPU, H100)]
        return [kernel.source().text.count("\n") for kernel in kernels]

    narrow, wide = lines(16), lines(256)
    assert len(narrow) == 4 and all(b <= a for a, b in zip(narrow, wide))


@pytest.mark.parametrize(
    ("function", "is_wide"),
    [
        (lambda h: h.tanh() * torch.arange(16), True),
        (lambda h: h - h.mean(), True),
        (lambda h: h / h.norm(), True),
        (lambda h: h.softmax(0), True),
        (lambda h: torch.where((h > 1).any(), h.amin(), h), True),
        (lambda h: h.roll(1), False),
        (lambda h: h * h[3], False),
        (lambda h: h * h.prod(), False),
        (lambda h: h + h.argmax(), False),
    ],
)
def test_what_keeps_a_dim_wide(function, is_wide):
    loop = gpuscan.Loop(lambda h, x: (function(h + x), h.sum()), torch.zeros(16))
    formula = describe(*calls_of(loop, [torch.empty(3, 9)])[0]).formula
    assert (formula.body.width, len(formula.fields)) == ((16, 1) if is_wide else (0, 16))


def test_a_wide_loop_is_pickled():
    loop = recurrence("RWKV-7", 64).loop()
    assert pickle.loads(pickle.dumps(loop)) == loop != recurrence("RWKV-7", 32).loop()


def _many_operations(h, x):
    for _ in range(400):
        h = h * x + 1
    return h, None


@pytest.mark.parametrize(
    ("step", "shape", "shapes", "words"),
    [
        (lambda h, x: (h, h), (17, 256), None, "up to 4,096 numbers in all"),
        (lambda h, x: (h.roll(1, 1), None), (3, 100), None, "not 300; a last dim of 8 to 256"),
        (lambda h, x: (h, None), (16,), ((17, 17),), "256 numbers in an input or an output"),
        (lambda h, x: (h, None), (256,), ((9, 256),), "an input may hold 2,?048"),
        (_many_operations, (256,), None, "100,000"),
    ],
)
def test_limits(step, shape, shapes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        gpuscan.Loop(step, torch.zeros(shape), shapes=shapes)
