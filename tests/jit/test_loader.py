"""Faults, with real processes and real builds. None may hang, crash or run the wrong code."""

import errno
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
import torch

import gpuscan
from gpuscan import jit
from gpuscan.caches import CACHES
from gpuscan.cli import doctor
from gpuscan.jit import cache, leftovers, loader, machine, rendering, toolchain
from gpuscan.jit.source import Source, Target
from tests.marks import slow
from tests.processes import ROOT, finish, run_python, script, start_python

TEMPLATE = 'extern "C" int answer() { return {{ n }}; } // {{ salt }}'
SCRIPT = f"""
import gpuscan
print(gpuscan.jit.load({TEMPLATE!r}, n=42, salt="").answer())
"""
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(CACHES, "libraries", {})
    return tmp_path / "cache"


@pytest.fixture
def builds(caplog):
    caplog.set_level(logging.INFO, "gpuscan")
    return lambda: sum("building" in message for message in caplog.messages)


def answer(n=42, salt=""):
    """As a new process would."""
    CACHES.libraries.clear()
    return jit.load(TEMPLATE, n=n, salt=salt).answer()


def files(folder):
    """Apart from the native call path, which a process's first `load` brings along."""
    return sorted(p for p in folder.rglob("*") if not p.is_dir() and not p.match("own_call-*.so"))


def replace_with(path, data):
    path.unlink()  # this process may have it mapped
    path.write_bytes(data)


def test_importing_loads_and_touches_nothing(folder):
    code = "import sys, gpuscan; print({'torch', 'jinja2', 'filelock'} & set(sys.modules))"
    assert run_python(code).stdout == "set()\n" and not folder.exists()


def test_a_build_says_so_once_and_a_hit_needs_no_tools(folder, tmp_path):
    assert run_python(SCRIPT).stderr == "gpuscan: building inline for cpu\n"
    assert folder.stat().st_mode & 0o777 == 0o700
    moved = folder.rename(tmp_path / "moved")
    before = [(path, path.stat().st_mtime_ns) for path in moved.rglob("*")]
    unneeded = "import sys; assert not {'torch.utils.cpp_extension', 'filelock'} & set(sys.modules)"
    done = run_python(SCRIPT + unneeded, GPUSCAN_CACHE_DIR=moved, PATH="", GPUSCAN_NO_BUILD=1)
    assert (done.stdout, done.stderr) == ("42\n", "")
    assert before == [(path, path.stat().st_mtime_ns) for path in moved.rglob("*")]


def test_logging_silences_builds():
    quiet = "import logging; logging.getLogger('gpuscan').setLevel('WARNING')"
    assert run_python(quiet + SCRIPT).stderr == ""


def test_no_build(monkeypatch, folder):
    monkeypatch.setenv("GPUSCAN_NO_BUILD", "1")
    with pytest.raises(jit.CacheMiss, match="gpuscan warm"):
        answer()
    assert not folder.exists()


@pytest.mark.parametrize(
    "moment",
    ["subprocess.Popen.communicate", slow("cache.publish"), slow("os.fsync"), slow("ctypes.CDLL")],
)
def test_a_killed_builder(folder, tmp_path, moment):
    temporary = Path(tempfile.mkdtemp())
    kill = f"""
import ctypes, os, subprocess, torch
from gpuscan.jit import cache
{moment} = lambda *args, **kwargs: os.kill(os.getpid(), 9)
"""
    finish(start_python(kill + SCRIPT, TMPDIR=temporary), code=-signal.SIGKILL)
    assert list(temporary.glob("gpuscan-*")) or "Popen" not in moment
    another = SCRIPT.replace("42", "43")
    assert run_python(SCRIPT + another, TMPDIR=temporary).stdout == "42\n43\n"
    assert not list(temporary.glob("gpuscan-*"))
    assert [path.suffix for path in files(folder) if path.suffix != ".lock"] == [".so"] * 2
    shutil.rmtree(temporary)


@pytest.mark.parametrize("count", [3, slow(8)])
def test_several_processes_build_once(folder, tmp_path, count):
    together = f"""
import os, pathlib, time, torch
gate = pathlib.Path({str(tmp_path)!r})
(gate / f"{{os.getpid()}}.ready").touch()
while len(list(gate.glob("*.ready"))) < {count}:
    time.sleep(0.01)
"""
    done = [finish(process) for process in [start_python(together + SCRIPT) for _ in range(count)]]
    assert {run.stdout for run in done} == {"42\n"}
    assert sum("building" in run.stderr for run in done) == len(files(folder)) == 1


def test_eight_threads_build_once_for_each_key(builds):
    def call(n):
        return jit.load(TEMPLATE, n=n, salt="").answer()

    numbers = [1] * 8 + [2, 3, 4]
    assert list(ThreadPoolExecutor(11).map(call, numbers)) == numbers and builds() == 4


def test_a_lock_that_is_never_released(folder, monkeypatch):
    answer()
    (entry,) = files(folder)
    entry.unlink()
    monkeypatch.setattr(loader, "LOCK_TIMEOUT_SECONDS", 0.2)
    with filelock.FileLock(f"{entry}.lock"):
        assert run_python("import gpuscan.jit.loader as l; l.LOCK_TIMEOUT_SECONDS = 0.2" + SCRIPT)
    assert files(folder) == [entry]


@pytest.mark.parametrize("flock", [slow("None"), "os.close(-1)"])
def test_locks_that_exclude_nobody_or_fail(folder, flock):
    broken = f"import fcntl, os; fcntl.flock = lambda *args: {flock}"
    done = [finish(process) for process in [start_python(broken + SCRIPT) for _ in range(3)]]
    assert {run.stdout for run in done} == {"42\n"} and len(files(folder)) == 1


@pytest.mark.parametrize("damage", ["empty", "truncated", "altered", "swapped"])
def test_a_damaged_entry_is_rebuilt(folder, builds, damage):
    answer(7)
    (other,) = files(folder)
    answer()
    (entry,) = set(files(folder)) - {other}
    data = entry.read_bytes()
    damaged = {
        "empty": b"",
        "truncated": data[: len(data) // 2],
        "altered": data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        "swapped": other.read_bytes(),
    }
    replace_with(entry, damaged[damage])
    assert (answer(), answer(), builds()) == (42, 42, 3)


def test_a_full_disk(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="No space left") as warned:
        assert (answer(1), answer(2)) == (1, 2)
    assert len(warned) == 1 and files(folder) == []
    with pytest.raises(jit.BuildError, match="GPUSCAN_CACHE_DIR"):
        gpuscan.warm("sum", "float32")


def test_running_out_of_room_in_the_build():
    code = """
        import resource, signal, gpuscan, pytest
        load = gpuscan.jit.load
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        for limit in (100, 10_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most))
            pytest.raises(gpuscan.jit.BuildError, load, 'extern "C" int answer() { return 42; }')
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        print(load('extern "C" int answer() { return 42; }').answer())
    """
    assert run_python(code, PYTHONDONTWRITEBYTECODE=1).stdout == "42\n"


@pytest.fixture
def volume(monkeypatch):
    """A folder that other users can reach."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(folder / "cache"))
    yield folder / "cache"
    shutil.rmtree(folder)


def run_as(user, code, **variables):
    """Everything is imported first, since the interpreter may lie in root's home."""
    prelude = f"""
import os, tempfile, torch, gpuscan, filelock
from unittest import mock
with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GPUSCAN_CACHE_DIR=folder):
    gpuscan.jit.loader.logger.disabled = True
    gpuscan.cumsum(torch.ones(1).short())
    gpuscan.jit.loader.logger.disabled = False
copies = [gpuscan.jit.build._private_cpp_extension() for _ in range(3)]
gpuscan.jit.build._private_cpp_extension = lambda **kw: vars(copies[-1]).update(kw) or copies.pop()
os.setgid({user}); os.setuid({user})
"""
    return run_python(prelude + code, **variables)


@as_root
@pytest.mark.slow
def test_a_cache_that_root_warmed_is_read_only_and_works(volume):
    gpuscan.warm("cumsum", "float32", arch="cpu")
    volume.chmod(0o555)
    done = run_as(
        NOBODY,
        "print(gpuscan.cumsum(torch.ones(2)).tolist())" + SCRIPT + SCRIPT.replace("42", "43"),
    )
    assert done.stdout == "[1.0, 2.0]\n42\n43\n"
    assert done.stderr.count("building") == 2 and done.stderr.count("cannot write") == 1


@as_root
@pytest.mark.slow
def test_users_of_a_world_writable_volume_keep_to_their_own(volume):
    volume.mkdir()
    volume.chmod(0o777)
    runs = [run_as(user, SCRIPT) for user in (NOBODY, NOBODY - 1, NOBODY - 1)]
    assert [(run.stdout, "building" in run.stderr) for run in runs] == [
        ("42\n", True),
        ("42\n", True),
        ("42\n", False),
    ]
    assert "another user" in runs[1].stderr and "cannot write" not in runs[1].stderr


@pytest.mark.parametrize("fault", ["mode", pytest.param("owner", marks=as_root)])
def test_what_another_user_could_have_written_needs_trust(folder, monkeypatch, fault):
    answer()
    (entry,) = files(folder)
    entry.chmod(0o666) if fault == "mode" else os.chown(entry, NOBODY, NOBODY)
    monkeypatch.setenv("GPUSCAN_NO_BUILD", "1")
    with pytest.raises(jit.CacheMiss, match="another user"):
        answer()
    monkeypatch.setenv("GPUSCAN_TRUST_CACHE", "1")
    assert answer() == 42


def test_entries_are_loaded_from_memory(folder, builds, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    assert [answer(n) for n in range(3)] == [0, 1, 2]
    folder.chmod(0o777)
    assert [answer(n) for n in range(3)] == [0, 1, 2] and builds() == 3
    assert "/memfd:inline-" in Path("/proc/self/maps").read_text()


def test_a_sandbox_that_runs_nothing_from_memory(monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(machine, "_from_memory", refuse)
    assert (answer(1), answer(2), answer(1)) == (1, 2, 1)


def test_entries_may_be_overwritten_while_in_use(folder):
    overwrite = f"""
import pathlib
for path in pathlib.Path({str(folder)!r}).rglob("*.so"):
    path.write_bytes(path.read_bytes())
"""
    run_python(SCRIPT)
    assert run_python(SCRIPT + overwrite + SCRIPT).stdout == "42\n42\n"


@pytest.mark.parametrize(("newer", "words"), [("glibc", "GLIBC_9"), ("CUDA", "with CUDA 14")])
def test_an_entry_from_a_newer_machine(folder, monkeypatch, capsys, newer, words):
    monkeypatch.setattr(machine, "driver_cuda_major", lambda: 13)
    source = Source("probe", '#include <stdio.h>\nextern "C" int f() { return puts(""); }', {})
    loader.store(source, Target())
    (entry,) = files(folder)
    library = cache.read(entry).library
    if newer == "glibc":
        cache.publish(entry, cache.Contents(library.replace(b"GLIBC_2", b"GLIBC_9"), 0))
    else:
        cache.publish(entry, cache.Contents(library, 14))
    with monkeypatch.context() as forbidden:
        forbidden.setenv("GPUSCAN_NO_BUILD", "1")
        with pytest.raises(jit.CacheMiss, match=words):
            loader.load_library(source, Target())
    with pytest.raises(RuntimeError, match=words):
        doctor._cache()
    assert [loader.store(source, Target()) for _ in range(2)] == [True, False]


def test_compiler_wrappers_are_used_only_if_asked_for(tmp_path, monkeypatch):
    for name in ("ccache", "sccache"):
        script(tmp_path / "bin" / name, "exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert answer(1) == 1
    wrapper = script(tmp_path / "my wrapper", f'touch {tmp_path}/used; exec "$@"')
    monkeypatch.setenv("CXX", f"'{wrapper}' c++ '-DUNUSED=$(touch {tmp_path}/run)'")
    assert answer(2) == 2 and (tmp_path / "used").exists() and not (tmp_path / "run").exists()


def test_a_compiler_that_knows_no_standard_after_17(tmp_path, monkeypatch):
    old = script(tmp_path / "old++", 'case "$*" in *-std=c++2*) exit 1;; esac; exec c++ "$@"')
    monkeypatch.setenv("CXX", str(old))
    assert answer() == 42


def test_fast_math_in_the_compiler_command_changes_nothing(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -Ofast -ffast-math")
    assert jit.load('extern "C" bool is_nan(double x) { return x != x; }').is_nan(torch.nan)
    assert (torch.tensor(1e-40) * 2).view(torch.int32) > 0


def test_a_compile_error_while_children_are_ignored():
    code = """
        import signal, gpuscan, pytest
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        broken = 'extern "C" int answer() { return typo; }'
        print(pytest.raises(gpuscan.jit.BuildError, gpuscan.jit.load, broken).value)
    """
    assert "typo" in run_python(code).stdout


def test_awkward_paths_and_an_environment_that_is_not_activated(tmp_path):
    odd = tmp_path / "a b$c:d|é"
    (odd / "tmp").mkdir(parents=True)
    (odd / "venv").symlink_to(sys.prefix)
    for name in ("gpuscan", "templates"):
        shutil.copytree(ROOT / name, odd / name)
    python = odd / "venv" / Path(sys.executable).relative_to(sys.prefix)
    code = "import torch, gpuscan; print(gpuscan.sum(torch.ones(3)).item(), gpuscan.__file__)"
    options = {"TMPDIR": odd / "tmp", "GPUSCAN_CACHE_DIR": odd / "cache", "PATH": "/usr/bin:/bin"}
    done = run_python(code, python=python, cwd=odd, PYTHONPATH="", **options)
    assert done.stdout.startswith(f"3.0 {odd}") and len(list(odd.rglob("reduce_sum*"))) == 1


def test_a_build_leaves_the_import_system_alone():
    """A finder that comes and goes makes another thread's import skip the one after it."""
    frozen = "import sys, torch; sys.meta_path, sys.path = tuple(sys.meta_path), tuple(sys.path)"
    done = run_python(f"{frozen}{SCRIPT}print('setuptools' in sys.modules)")
    assert done.stdout == "42\nFalse\n"


def test_no_compiler_then_a_retry(monkeypatch):
    for variable, value in (("PATH", ""), ("CXX", "/no/such/compiler")):
        with monkeypatch.context() as broken, pytest.raises(jit.BuildError, match="install g"):
            broken.setenv(variable, value)
            answer()
    assert answer() == 42


def test_no_nvcc_or_one_too_old(monkeypatch, tmp_path):
    source = Source("empty", "", {})
    nvcc = tmp_path / "cuda" / "bin" / "nvcc"
    monkeypatch.setattr(toolchain, "_nvcc_candidates", lambda: [nvcc])
    with pytest.raises(jit.BuildError, match=r"no working nvcc.*\[nvcc\]"):
        loader.load_library(source, Target(90))
    script(nvcc, "echo release 11.4 sm_70 sm_80")
    with pytest.raises(jit.BuildError, match=r"nvcc 11.4 .* cannot build for sm_90.*\[nvcc\]"):
        loader.load_library(source, Target(90))
    script(nvcc, "echo release 13.0 sm_90")
    monkeypatch.setattr(machine, "driver_cuda_major", lambda: 12)
    with pytest.raises(jit.BuildError, match=r"too new for this machine's driver.*cuda-nvcc=12"):
        loader.load_library(source, Target(90, "H100"))


def test_a_fork_during_a_build(tmp_path):
    slow = script(tmp_path / "slow++", f'touch {tmp_path}/started; sleep 1; exec c++ "$@"')
    code = f"""
        import os, threading, time, gpuscan
        def load():
            return gpuscan.jit.load({TEMPLATE!r}, n=42, salt="").answer()
        threading.Thread(target=load).start()
        while not os.path.exists("{tmp_path}/started"):
            time.sleep(0.01)
        if os.fork() == 0:
            os._exit(load())
        print(load(), os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code, CXX=slow).stdout == "42 42\n"


def test_an_interrupted_build_stops_its_compiler(tmp_path):
    stuck = script(tmp_path / "stuck++", f"echo $$ > {tmp_path}/pid; exec sleep 100")
    code = f"""
import os, signal, gpuscan
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    gpuscan.jit.load({TEMPLATE!r}, n=42, salt="")
except KeyboardInterrupt:
    del os.environ["CXX"]
"""
    process, deadline = start_python(code + SCRIPT, CXX=stuck), time.monotonic() + 100

    def is_waiting_for_the_compiler():
        """On a busy machine, the compiler can start before Popen has returned its handle."""
        has_started = (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()
        return has_started and "sleeping" in Path(f"/proc/{process.pid}/status").read_text()

    while not is_waiting_for_the_compiler():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert finish(process).stdout == "42\n"
    status = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/status")
    assert not status.exists() or "zombie" in status.read_text()


def test_our_own_templates_are_keyed_by_just_what_they_include(tmp_path, monkeypatch):
    monkeypatch.setattr(rendering, "TEMPLATES", tmp_path)
    (tmp_path / "kernel.j2").write_text('#include "value.h"\n{{ n }}')
    (tmp_path / "value.h").write_text("1")
    first, again, other = (rendering.BundledSource("k", "kernel.j2", {"n": n}) for n in (1, 1, 2))
    assert first.digest == again.digest != other.digest and first.headers == {"value.h": "1"}
    (tmp_path / "unrelated.h").write_text("1")
    assert rendering.BundledSource("k", "kernel.j2", {"n": 1}).digest == first.digest
    (tmp_path / "value.h").write_text("2")
    assert rendering.BundledSource("k", "kernel.j2", {"n": 1}).digest != first.digest
    with pytest.raises(jit.TemplateError, match="changed while in use"):
        loader.store(again, Target())


def test_an_edited_header_is_a_new_key(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "value.h").write_text('#include "../value.h"\n')
    template = tmp_path / "kernel.cpp.j2"
    template.write_text('#include "deep/value.h"\nextern "C" int get() { return VALUE; }')
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        assert jit.load(template).get() == value


def test_statics_are_not_shared_between_libraries():
    text = """template <int> int& count() { static int n; return n; }
              extern "C" int next() { return ++count<0>(); } // {{ salt }}"""
    assert [jit.load(text, salt=uuid.uuid4()).next() for _ in range(2)] == [1, 1]


def test_building_leaves_the_process_as_it_was():
    from torch.utils import cpp_extension

    def state():
        settings = {k: repr(v) for k, v in vars(cpp_extension).items() if k.isupper()}
        versions = dict(cpp_extension.JIT_EXTENSION_VERSIONER.entries)
        loaded = set(torch.ops.loaded_libraries)
        return dict(os.environ), os.getcwd(), settings, versions, loaded, logging.root.level

    before = state()
    assert answer() == 42 and state() == before
    assert not list(leftovers._temporary_root().glob(f"{leftovers.FOLDER_PREFIX}*-{os.getpid()}-*"))
    assert len(list(cache.entries())) == 1
