"""The examples, the notebook and the manual's code all run."""

import doctest
import re
import runpy

import pytest
import torch

import gpuscan
from gpuscan.backends import devices
from gpuscan.jit import cache
from gpuscan.jit.own.function import Function
from tests import oracle
from tests.marks import quick_and_slow
from tests.processes import ROOT, finish, start

EXAMPLES = ROOT / "examples"
SCRIPTS = "top_p expert_slots cu_seqlens mean_pooling advantages transmittance linear_rnn"
SCRIPTS += " complex_lru biquad hidden_markov kalman log_sum hardcoded_mask warp_sum"
SCRIPTS += " spiking_network crf iir_filter mamba_block graph_attention"


@pytest.mark.parametrize(
    "name",
    [
        *quick_and_slow(SCRIPTS.split(), ["top_p", "advantages", "hardcoded_mask"]),
        pytest.param("own_kernel", marks=pytest.mark.gpu),
    ],
)
def test_script(name, capsys):
    runpy.run_path(f"{EXAMPLES}/{name}.py", run_name="__main__")  # each checks its own results
    assert capsys.readouterr().out


def test_the_quick_start_prints_no_warnings():
    done = finish(start(EXAMPLES / "quickstart.py"))
    assert "sum: 36.0" in done.stdout and done.stdout.endswith("True\n")
    assert all(line.startswith("gpuscan: building") for line in done.stderr.splitlines())


def test_gpu_mode_entries(device):
    prefixsum, vectorsum = (
        runpy.run_path(f"{EXAMPLES}/gpumode_{name}.py")["custom_kernel"]
        for name in ("prefixsum", "vectorsum")
    )
    x = torch.randn(50_000, device=device)
    oracle.assert_same(prefixsum((x, torch.empty_like(x))), oracle.cumsum(x))
    oracle.assert_same(vectorsum((x, x.new_empty(1))), x.double().sum().float())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scans", "templates"])
def test_the_benchmark_stores_one_build_under_many_names(kind, nvcc, tmp_path, monkeypatch):
    """This step calls gpuscan's internals, and CI has no GPU to run the benchmark itself."""
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(devices.BY_DEVICE_TYPE, "cuda", lambda device: devices.named("sm_90"))
    script = runpy.run_path(f"{EXAMPLES}/benchmark/many_kernels.py")
    assert script["Kernels"](kind, torch.empty(8, 512, device="meta")).store() > 0
    kernels = [entry for entry in cache.entries() if entry.runtime and not entry.is_damaged]
    assert len(kernels) == script["KERNELS"]


@pytest.mark.slow
def test_torchrun():
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    process = start(*launcher.split(), EXAMPLES / "sharded_sequence.py", GLOO_SOCKET_IFNAME="lo")
    assert finish(process).stdout.count("agree") == 2


@pytest.mark.slow
def test_the_notebook_runs_and_survives_an_interrupted_build(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    stuck = tmp_path / "stuck++"
    stuck.write_text("#!/bin/sh\nkill -INT $KERNEL; exec sleep 100\n")
    stuck.chmod(0o755)
    interrupted = nbformat.v4.new_code_cell(
        f"import os, torch\nos.environ.update(CXX='{stuck}', KERNEL=str(os.getpid()))\n"
        "try:\n    gpuscan.cumsum(torch.ones(5, 9))\nfinally:\n    del os.environ['CXX']",
        metadata={"tags": ["raises-exception"]},
    )
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    notebook.cells.insert(2, interrupted)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    nbclient.execute(notebook)
    assert notebook.cells[1].outputs[0].text == "torch loaded: False\n"
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt"
    assert "image/png" in notebook.cells[-1].outputs[-1].data


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_blocks(page, fence, capsys):
    """They share their names. `print(...)  # text` promises that output."""
    names = {}
    for block in re.findall(f"```{fence}\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, names)
        promised = re.findall(r"^print\(.*\)  # (.*)$", block, re.MULTILINE)
        assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize(
    "page",
    quick_and_slow(PAGES, [page for page in PAGES if page.name == "README.md"]),
    ids=lambda path: path.name,
)
def test_the_manual(page, capsys):
    run_blocks(page, "python", capsys)
    for file, place in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if place:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert place in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


@pytest.mark.gpu
def test_the_port_from_load_inline(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability()))
    run_blocks(ROOT / "docs" / "own-kernels.md", "python cuda", capsys)


def public_names():
    found = {"as_op": Function.as_op, "MaskedSum": gpuscan.nn.MaskedSum}
    for module in (gpuscan, gpuscan.jit, gpuscan.distributed):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    errors = [name for name, value in found.items() if Exception in getattr(value, "__mro__", ())]
    return {name: value for name, value in found.items() if callable(value) and name not in errors}


@pytest.mark.parametrize("name", quick_and_slow(public_names(), ["gpuscan.cumsum", "gpuscan.scan"]))
def test_every_docstring_has_an_example_that_works(name, request, monkeypatch):
    if "distributed" in name:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        request.addfinalizer(torch.distributed.destroy_process_group)
    names, runner, report = {"torch": torch, "gpuscan": gpuscan}, doctest.DocTestRunner(), []
    for example in doctest.DocTestFinder().find(public_names()[name], globs=names):
        runner.run(example, out=report.append)
    assert runner.tries and not runner.failures, "".join(report)
