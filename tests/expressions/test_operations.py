"""Each function of an Operator beside torch's own, at zeros, infinities, NaN and extremes."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gpuscan
from tests.oracle import assert_same

SIZES = [0.0, 1e-20, 0.5, 1.0, 2.0, 2.5, 25.0, 89.0, 104.0, 1e10, 1e38, math.inf]
FLOATS = [*SIZES, *[-size for size in SIZES], math.nan]
INTEGERS = [0, 1, -1, 2, -2, 7, -7, 31, 2**31 - 1, -(2**31) + 1]


def of_one(names, module=torch):
    return {name: lambda x, y, name=name: getattr(module, name)(x) for name in names.split()}


def of_two(names):
    return {name: getattr(torch, name) for name in names.split()}


def over_both(names):
    return {n: lambda x, y, n=n: getattr(torch.stack([x, y]), n)(0) for n in names.split()}


GROUPS = {
    "exact": of_one("neg abs floor ceil trunc round sign square reciprocal relu")
    | of_one("isfinite isnan isinf logical_not")
    | of_one("nan_to_num")
    | of_two("fmax fmin")
    | {"nan_to_num with values": lambda x, y: x.nan_to_num(1, 2, 3)}
    | of_two("add sub mul div maximum minimum remainder fmod copysign lt le eq ne logical_xor")
    | {"floor_divide": lambda x, y: (x // y).detach(), "angle": lambda x, y: (x + 0.0).angle()},
    "transcendental": of_one("sqrt rsqrt exp exp2 expm1 log log2 log1p sigmoid tanh sin cos erf")
    | of_one("softplus silu logsigmoid", F)
    | of_two("pow logaddexp atan2 hypot")
    | {f"{base} ** x": lambda x, y, base=base: base**x for base in (0, 1, 2)}
    | {f"x ** {power}": lambda x, y, power=power: x**power for power in (0, 1, 3, -1)},
    "choices": over_both("amax amin argmax argmin sum mean any all")
    | {f"lerp {w}": lambda x, y, w=w: torch.lerp(x, y, w) for w in (0.0, 0.25, 0.75, 1.0)}
    | {
        "clamp": lambda x, y: x.clamp(-0.75, 3),
        "masked_fill": lambda x, y: x.masked_fill(y > 0, -math.inf),
        "logsumexp": lambda x, y: torch.stack([x.clamp(-99, 99), y]).logsumexp(0),
        "bfloat16": lambda x, y: x.bfloat16(),
    },
}


def elementwise(functions, x, y):
    def finish(state, x, y):
        return tuple(function(x, y) for function in functions)

    return gpuscan.scan((x, y), gpuscan.Operator(torch.add, 0, lift=lambda x, y: 0, finish=finish))


def pairs(values, dtype=torch.float32):
    """They are strided, since torch's vectorised loops are looser at the extremes."""
    return torch.tensor(list(itertools.product(values, values)), dtype=dtype).T


@pytest.mark.parametrize("group", GROUPS)
def test_values_and_gradients(device, group):
    """Gradients are compared where torch's is a number: gpuscan lets 0 win over NaN."""
    functions, (x, y) = GROUPS[group], pairs(FLOATS)
    # Each function takes its gradient from a row of its own.
    rows = [
        values.to(device).expand(len(functions), -1).clone().requires_grad_() for values in (x, y)
    ]
    results = [result[n] for n, result in enumerate(elementwise(functions.values(), *rows))]
    total = sum(result.double().sum() for result in results if result.requires_grad)
    gradients = torch.stack(torch.autograd.grad(total, rows), 1).cpu()
    leaves = x.requires_grad_(), y.requires_grad_()
    for (name, function), found, gradient in zip(functions.items(), results, gradients):
        expected = function(*leaves)
        is_compared = ~expected.isnan() if "lerp" in name else torch.ones_like(x, dtype=torch.bool)
        options = {
            "rtol": 2e-5,
            "equal_nan": True,
            "msg": lambda text, name=name: f"{name}: {text}",
        }
        assert_close(found.cpu()[is_compared], expected[is_compared], atol=1e-37, **options)
        if expected.requires_grad:
            wanted = torch.stack(
                torch.autograd.grad(expected.sum(), leaves, materialize_grads=True)
            )
            is_compared = ~wanted.isnan() & ~expected.isnan()
            assert_close(gradient[is_compared], wanted[is_compared], atol=1e-6, **options)


def test_the_sign_of_a_floored_zero(device):
    x, y = pairs([0.0, -0.0, 1.0, -1.0, 3.0, -3.0, math.inf, -math.inf])
    assert_same(elementwise([torch.floor_divide], x.to(device), y.to(device))[0], x // y)


def test_the_angle_of_a_negative_zero(device):
    """Versions of torch differ here."""
    x = torch.tensor([-0.0, 0.0, -1.0], device=device)
    assert_same(elementwise([lambda x, y: x.angle()], x, x)[0], [0, 0, math.pi])


def test_integers(device):
    functions = of_one("neg abs sign square bitwise_not floor isnan sqrt angle nan_to_num")
    functions |= of_two(
        "add sub mul maximum fmax bitwise_xor bitwise_left_shift bitwise_right_shift"
    )
    functions |= {
        name: lambda x, y, name=name: getattr(torch, name)(x, torch.where(y == 0, 5, y))
        for name in ("div", "floor_divide", "remainder", "fmod")
    }
    functions |= {
        "pow": lambda x, y: x ** (y % 32),
        "masked_fill": lambda x, y: x.masked_fill(y > 0, 0.0),
        "masked_fill of bools": lambda x, y: (x > 0).masked_fill(y > 0, 2),
        "square of bools": lambda x, y: (x > 0).square(),
    }
    x, y = pairs(INTEGERS, torch.int32)
    found = elementwise(functions.values(), x.to(device), y.to(device))
    expected = {name: function(x, y) for name, function in functions.items()}
    assert_close(dict(zip(functions, found)), expected, equal_nan=True, check_device=False)


def test_complex_numbers_on_the_axes(device):
    names = "abs angle sqrt exp expm1 log log1p sigmoid tanh sin cos square isfinite"
    functions = of_one(names) | {"z ** 0": lambda z, w: z**0, "z ** w": torch.pow}
    z = torch.complex(*pairs([0.0, 1e-10, 1.0, -1.0, 3.0, -20.0]))
    w = z.roll(1) / 8
    z, w = torch.cat([z, z[:1]]), torch.cat([w, z[:1]])  # with 0 ** 0
    found = elementwise(functions.values(), z.to(device), w.to(device))
    for (name, function), result in zip(functions.items(), found):
        expected = function(z.cdouble(), w.cdouble()).to(result.dtype)
        if name == "z ** w":
            expected[-1] = 1
        is_finite = expected.isfinite()
        assert_close(result.cpu()[is_finite], expected[is_finite], rtol=2e-5, atol=1e-6, msg=name)
