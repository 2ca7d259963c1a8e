import json
import os
import time

import pytest
import torch

from gpuscan import Config
from gpuscan.backends.cuda import cards, winners
from gpuscan.cli import main
from gpuscan.jit import cache, loader
from gpuscan.warmup import catalog, tune
from tests.marks import slow
from tests.planning import CPU, cuda, kernel
from tests.processes import ROOT, finish, run_python, start, start_python

FORMATS = ROOT / "tests" / "formats"
JOB = """
    import torch, gpuscan
    x = torch.ones(4, 20, device="{device}", requires_grad=True)
    mask = gpuscan.StaticMask.from_lengths([1, 2, 3, 4], 20)
    gpuscan.masked_sum(gpuscan.cumprod(x, initial=2), mask).sum().backward()
    parity = gpuscan.scan(x.detach().int(), gpuscan.Operator("a ^ b", 0), 0)
    gpuscan.cumsum(parity, out=torch.empty(20, 4, device=x.device).T)
    own = gpuscan.jit.load('extern "C" int answer() {{ return 42; }}')
    print(x.grad.sum().item(), parity.sum().item(), own.answer())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cli(capsys):
    def run(*arguments, code=0):
        assert main([str(argument) for argument in arguments]) == code
        printed = capsys.readouterr()
        return printed.err if code == 2 else printed.out

    return run


def test_help_is_quick_and_usage_errors_exit_with_2():
    done = finish(start("-X", "importtime", "-m", "gpuscan", "warm", "--help"))
    assert "GPUSCAN_RECORD" in done.stdout and "torch" not in done.stderr
    assert "usage" in finish(start("-m", "gpuscan", "cache"), code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("warm --op cumsun", "choose from cumsum"),
        ("warm --dtype float", "choose from bool"),
        ("warm --arch hopper", "like sm_90"),
        ("warm --op sum -j 0", "at least 1"),
        ("warm --from missing.txt", "missing.txt"),
        ("render cumsum --dim 3", "out of range"),
        ("render cumsum --warps 3", "power of two"),
    ],
)
def test_user_errors_are_one_line(cli, arguments, words):
    (line,) = cli(*arguments.split(), code=2).splitlines()
    assert words in line


@pytest.mark.slow
def test_a_recorded_job_runs_without_a_compiler(cli, device, tmp_path, folder):
    listed, job = tmp_path / "kernels.txt", JOB.format(device=device)
    ranks = [start_python(job, GPUSCAN_RECORD=listed) for _ in range(2)]
    first, _ = map(finish, ranks)
    needed = {entry.path.name for entry in cache.entries()}
    cli("cache", "clear")
    listed.write_bytes(listed.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    cli("warm", "--from", listed)
    built = {entry.path.name for entry in cache.entries()}
    assert needed <= built and len(built) <= 2 * len(needed)  # each with its general kernel
    assert run_python(job, GPUSCAN_NO_BUILD=1, PATH="").stdout == first.stdout


def test_version_1_lists_still_warm(cli):
    assert cli("warm", "--from", FORMATS / "kernels-1.txt").startswith("14 built")
    assert [path.name for path in cache.folders()] in (["cpu", "sm_90"], [*_own_gpu(), "cpu"])


@pytest.mark.parametrize(("version", "kernels"), [(2, 6), slow(3, 8)])
def test_later_lists_still_warm(cli, version, kernels):
    assert cli("warm", "--from", FORMATS / f"kernels-{version}.txt").startswith(f"{kernels} built")


def _own_gpu():
    return cards.of_device(0).target.folders[:1] if torch.cuda.is_available() else []


def line_with(**fields):
    record = json.loads((FORMATS / "kernels-1.txt").read_text().splitlines()[0])
    return json.dumps(record | {"call": record["call"] | fields})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cumsum", "not a line"),
        ('{"version": 4}', "upgrade"),
        ('{"version": 1}', "not describe"),
        ("[" * 100_000, "not a line"),
        (json.dumps({"version": "2" * 10**6}), "upgrade"),
        (line_with(operator="-" * 100_000 + "1"), "at most 65,536 characters"),
        (line_with(operator="-" * 60_000 + "1"), "neither a built-in"),
        (line_with(static_mask="10000000x0:"), "at most 65,536"),
        (line_with(static_mask="4x20:1"), "cannot have 1 elements"),
        (line_with(dtype="x" * 10**6), "not describe"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_named_before_anything_is_built(cli, tmp_path, folder, line, words):
    good = (FORMATS / "kernels-1.txt").read_text().splitlines()[0]
    (tmp_path / "list").write_text(f"{good}\n\n{line}\n")
    message = cli("warm", "--from", tmp_path / "list", code=2)
    assert "line 3" in message and words in message and len(message) < 600 and not folder.exists()


def test_cache_commands(cli, folder):
    assert cli("cache", "path") == f"{folder}\n" and cli("cache", "list", "--json") == "[]\n"
    for op in ("sum", "prod", "amax"):
        loader.store(kernel(op, torch.int8, (9,), CPU).source(), CPU.target)
    listing = json.loads(cli("cache", "list", "--json"))
    assert [(row["gpu"], row["bytes"] > 0) for row in listing] == [("cpu", True)] * 3
    assert "reduce_prod_int8" in cli("cache", "list")

    old, damaged, sound = (entry.path for entry in cache.entries())
    os.utime(old, (time.time() - 40 * 86400,) * 2)
    damaged.write_bytes(b"")
    foreign = {folder / "notes.txt", folder / "cpu" / "mine.so"}
    tuned = folder / "cpu" / "tuning.json"
    for path in (*foreign, tuned):
        path.touch()
    for arguments, left in (
        ("prune", {sound, tuned}),
        ("clear", {tuned}),
        ("clear --tuning", set()),
    ):
        cli("cache", *arguments.split())
        assert {path for path in folder.rglob("*") if path.is_file()} == foreign | left


def test_a_linked_folder_is_listed_and_cleared(cli, folder, tmp_path):
    folder.mkdir()
    (tmp_path / "elsewhere").mkdir()
    (folder / "cpu").symlink_to(tmp_path / "elsewhere")
    cli("warm", "--op", "sum", "--dtype", "int8", "--arch", "cpu")
    assert "reduce_sum_int8" in cli("cache", "list")
    cli("cache", "clear")
    assert not list((tmp_path / "elsewhere").iterdir())


def test_other_systems_get_a_clear_message():
    script = "import sys; from gpuscan.cli import main; sys.platform = 'win32'; main(['warm'])"
    assert run_python(script).stderr.startswith("gpuscan: gpuscan runs on Linux, not win32")


def test_doctor(folder):
    rows = json.loads(finish(start("-m", "gpuscan", "doctor", "--json")).stdout)
    assert "built and ran" in rows[-1]["detail"] and not folder.exists()
    done = finish(start("-m", "gpuscan", "doctor", CXX="missing++", COLUMNS=200), code=1)
    assert "install g++" in done.stdout and "Traceback" not in done.stderr


def test_render(cli):
    text = cli(
        *["render", "masked_sum", "--shape", "2", "9", "--lengths", "3", "7", "--warps", "2"]
    )
    assert "{ 3, 7 }" in text and "n % 9 < kMaskTable[n / 9]" in text
    assert "sweep_down" in cli("render", "cumsum", "--headers")


def planned(length=2**26):
    return kernel("cumsum", shape=(length,), gpu=cuda(89, "NVIDIA L4")).variant.settings


def test_version_1_tuning_results_are_used_and_kept(folder):
    (folder / "NVIDIA-L4").mkdir(parents=True)
    (folder / "NVIDIA-L4" / "tuning.json").write_bytes((FORMATS / "tuning-1.json").read_bytes())
    winners.save(cuda(89, "NVIDIA L4").target, {"another kind": Config(warps=2)})
    found = planned()
    assert (found.strategy, found.shape.positions, found.warps) == ("persistent", 2048, 8)


def test_huge_calls_are_tuned_like_large_ones_until_they_have_their_own_result(folder):
    target = cuda(89, "NVIDIA L4").target
    winners.save(target, {"scan_sum_float32 rows large": Config(warps=2)})
    assert planned(2**28).warps == 2
    winners.save(target, {"scan_sum_float32 rows huge": Config(warps=8)})
    assert (planned(2**26).warps, planned(2**28).warps) == (2, 8)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "[" * 9999,
        '{"version": 9}',
        '{"version": 1, "winners": {"k": {"strategy": "three_pass"}}}',
    ],
    ids=lambda text: text[:20],
)
def test_damaged_tuning_results_are_ignored_with_a_warning(folder, text):
    (folder / "NVIDIA-L4").mkdir(parents=True)
    (folder / "NVIDIA-L4" / "tuning.json").write_text(text)
    with pytest.warns(RuntimeWarning, match="gpuscan tune"):
        assert planned().strategy == "lookback"


@pytest.mark.gpu
def test_tune(cli, monkeypatch):
    slow, sound = Config("two_pass", 256, 8), Config("lookback", 8192, 4)
    target, kind = cards.of_device(0).target, "scan_sum_float32 rows large"
    monkeypatch.setattr(catalog, "LENGTHS", (2**26,))
    monkeypatch.setattr(tune, "CANDIDATES", [slow, sound])
    times = iter([9, 1, 5] * 2)  # the card is shared with other tests
    monkeypatch.setattr(tune.timing, "microseconds", lambda work: work() and next(times))
    rows = json.loads(cli("tune", "--op", "cumsum", "--json"))
    assert rows[0]["kind"] == kind and winners.stored(target)[kind] == sound
