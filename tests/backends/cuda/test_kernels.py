"""What nvcc can show without a GPU: kernels compile, fit and do not spill."""

import math
import re
import subprocess

import pytest
import torch

import gpuscan
from gpuscan.calls.request import Operands, Request
from gpuscan.config import STRATEGIES
from gpuscan.warmup import catalog
from tests.loops import BUILT_IN_SCANS, OPERATORS
from tests.marks import quick_and_slow, slow
from tests.planning import H100, best_plans, calls_made, cuda, kernel, planned
from tests.random_calls import SCANS, RandomCall


def compile_report(nvcc, kernel, folder, appended=""):
    source = kernel.source()
    for name, text in {**source.headers, "kernel.cu": source.text + appended}.items():
        (folder / name).write_text(text)
    command = [nvcc, *kernel.backend.target.flags, "-Xptxas", "-v", "-cubin", "kernel.cu"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize("arch", quick_and_slow([75, 80, 86, 89, 90, 100, 120], [75]))
def test_every_architecture(nvcc, arch, tmp_path):
    gpu = cuda(arch)
    # Each strategy meets the oldest, the measured and the newest, and one of the others.
    strategies = STRATEGIES[1:] if arch in (75, 90, 120) else [STRATEGIES[1 + arch % 3]]
    for variant in (
        *(kernel("cumsum", torch.bfloat16, gpu=gpu, strategy=name) for name in strategies),
        kernel("logsumexp", torch.float16, (2**20, 40), gpu, extras=["offsets"]),
        kernel("masked_sum", torch.float64, (4, 20), gpu),
    ):
        assert f"for 'sm_{arch}'" in compile_report(nvcc, variant, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 86, 120])
@pytest.mark.parametrize("states", [4, 16])  # unrolled, and wide
def test_loops_on_other_architectures(nvcc, arch, states, tmp_path):
    u, A, B = (
        torch.empty(shape, dtype=torch.float16, device="meta", requires_grad=True)
        for shape in ((8, 1536, 512), (1536, states), (8, states, 512))
    )
    calls = calls_made(lambda: gpuscan.selective_scan(u, u, A, B, B).backward(u.detach()))
    for call in calls[:2]:  # the forward loop, and the backward one
        plan = cuda(arch).plan(*call)
        assert plan.problem.formula.body
        assert f"for 'sm_{arch}'" in compile_report(nvcc, plan.kernel, tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        {"name": "cumsum"},
        {"name": "sum", "extras": ["offsets"]},
        *(slow({"name": name}) for name in catalog.NAMES if name != "cumsum"),
        *(slow({"name": "cumsum", "dtype": dtype}) for dtype in (torch.bfloat16, torch.int32)),
        slow({"name": "cumsum", "shape": (2**18,)}),
        slow({"name": "cumsum", "shape": (2**22, 32), "dim": 1}),
        slow({"name": "cumsum", "shape": (2**20, 256)}),
        slow({"name": "cumsum", "shape": (2**22, 8)}),
        slow({"name": "cumsum", "extras": ["resets"]}),
        slow({"name": "cumsum", "extras": ["offsets"]}),
        slow({"name": "cumsum", "shape": (2**22, 9)}),
        slow({"name": "cumsum", "shape": (4001, 4001)}),
        slow({"name": "linear_recurrence", "shape": (16, 4096, 1024), "dim": 1}),
    ],
    ids=lambda call: " ".join(map(str, call.values())),
)
def test_no_spills(nvcc, call, tmp_path):
    report = compile_report(nvcc, kernel(**call), tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}


@pytest.mark.parametrize("name", [slow("linear_recurrence"), "logcumsumexp", slow("matrices")])
def test_gradients_do_not_spill(nvcc, name, tmp_path):
    def forward_and_backward():
        loop = (OPERATORS | BUILT_IN_SCANS)[name]
        inputs = [torch.empty(2**12, 2**14, *own, device="meta") for own in loop.shapes()]
        inputs = [input.requires_grad_() for input in inputs]
        if name == "matrices":
            result = gpuscan.scan(inputs, loop.operator())[1]
        else:
            result = getattr(gpuscan, name)(*inputs)
        result.backward(torch.empty_like(result))

    (plan,) = best_plans(H100, *calls_made(forward_and_backward)[1])
    report = compile_report(nvcc, plan.kernel, tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}


@pytest.mark.slow
def test_a_wide_gradient_keeps_its_streams_in_registers(nvcc, tmp_path):
    def delta_rule(s, v, q, k, decay, beta):
        s = decay * s
        s = s + beta * (v - (s * k).sum()) * k
        return s, (s * q).sum().to(v)

    loop = gpuscan.Loop(delta_rule, torch.zeros(128), shapes=((), (128,), (128,), (), ()))
    v, q, k = torch.empty(3, 4, 2048, 16, 128, device="meta", dtype=torch.bfloat16)
    decay, beta = torch.empty(2, 4, 2048, 16, 1, device="meta")
    inputs = [x.requires_grad_() for x in (v, q[..., None, :], k[..., None, :], decay, beta)]
    calls = calls_made(lambda: gpuscan.scan(inputs, loop, 1).backward(v.detach()))
    report = compile_report(nvcc, H100.plan(*calls[1]).kernel, tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}


def test_vectors_of_bytes_compile(nvcc, tmp_path):
    op = gpuscan.Operator(torch.bitwise_xor, torch.zeros(3, dtype=torch.uint8))
    x = torch.empty(700, 3, dtype=torch.uint8, device="meta")
    (plan,) = best_plans(H100, *calls_made(lambda: gpuscan.scan(x, op, 0))[0])
    assert "for 'sm_90'" in compile_report(nvcc, plan.kernel, tmp_path)


@pytest.mark.parametrize("dim", [0, 1])
def test_general_kernels_do_not_spill(nvcc, dim, tmp_path):
    general = H100.general_kernel(planned("cumsum", shape=(99, 99), dim=dim))
    report = compile_report(nvcc, general, tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}


@pytest.mark.parametrize(("arch", "kilobytes"), [(75, 64), slow(86, 99)])
def test_defaults_fit_a_card_with_little_shared_memory(nvcc, arch, kilobytes, tmp_path):
    kernels = []
    for seed in range(150):
        call = RandomCall(seed, "cpu", most_elements=2000)
        inputs = tuple(
            input.to("meta").expand(2**24, *call.shape).contiguous() for input in call.inputs
        )
        request = Request(call.operator, (call.dims[0] + 1,), reduce=call.name not in SCANS)
        kernels.append(cuda(arch).plan(request, Operands(inputs, inputs[0].double())).kernel)

    def tile_bytes(kernel):
        element = sum(operand.dtype.itemsize for operand in kernel.work.operands)
        return element * math.prod(kernel.variant.settings.shape)

    # The compiler knows the true size; ask it about the largest tiles.
    for largest in sorted(set(kernels), key=tile_bytes)[-3:]:
        fits = f"static_assert(gpuscan::kSharedBytes<gpuscan::Spec> <= {kilobytes} * 1024);"
        assert "registers" in compile_report(nvcc, largest, tmp_path, fits)
