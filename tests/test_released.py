"""Programs written for a release, and files that it stored, work for ever."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import gpuscan.library
from gpuscan.cli import main
from tests.marks import CUDA, quick_and_slow, slow
from tests.processes import run_python
from tests.released import PROGRAMS
from tests.released.programs import digest, interface

RELEASED = Path(__file__).with_name("released")
older_releases_are_slow = pytest.mark.parametrize(
    "release", quick_and_slow(PROGRAMS, list(PROGRAMS)[-1:]), indirect=True
)


@pytest.fixture(params=PROGRAMS)
def release(request):
    return RELEASED / request.param


@pytest.fixture
def programs(release):
    return PROGRAMS[release.name]


@pytest.fixture
def digests(release):
    return json.loads((release / "digests.json").read_text())


@pytest.mark.parametrize("backend", ["cpu", slow("emulated"), CUDA], indirect=True)
def test_forward_results_keep_their_bits(backend, programs, digests):
    found = {name: digest(call()) for name, call in programs.forward_calls(backend).items()}
    assert found == {name: digests[name] for name in found}


def test_names_stay_and_signatures_only_gain_options(release):
    current = interface()
    for name, released in json.loads((release / "interface.json").read_text()).items():
        assert name in current
        if released is not None:
            positional = [
                parameter for parameter in released if parameter[1].startswith("POSITIONAL")
            ]
            assert current[name][: len(positional)] == positional, name
            assert all(parameter in current[name] for parameter in released), name
            assert all(
                parameter[2] != "required"
                for parameter in current[name]
                if parameter not in released
            )


def test_the_operator_only_gains_optional_arguments(release):
    released = torch._C.parse_schema((release / "schema.txt").read_text().strip())
    assert torch.ops.gpuscan.run.default._schema.is_backward_compatible_with(released)


def test_pickles(release, programs, digests):
    objects = pickle.loads((release / "objects.pickle").read_bytes())
    assert programs.use(objects) == digests["objects"]
    fresh = programs.stored_objects()
    values = [name for name in objects if "module" not in name and name != "torch operator"]
    assert all(objects[name] == fresh[name] for name in values)


@older_releases_are_slow
def test_an_exported_program_runs_in_a_new_process(release, digests):
    script = f"""
        import torch, gpuscan.library
        model = torch.export.load({str(release / "model.pt2")!r}).module()
        from tests.released import programs
        print(programs.digest(model(programs.noise(4, 20).float())))
    """
    assert run_python(script).stdout.strip() == digests["model"]


@older_releases_are_slow
def test_a_warm_up_list_still_serves_its_job(release, programs, digests, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path))
    gpuscan.warm(from_file=release / "kernels.txt")
    job = f"from {programs.__name__} import job; print(job())"
    assert run_python(job, GPUSCAN_NO_BUILD=1).stdout.strip() == digests["job"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listed", "job", "printed"),
    [
        ("kernels-carry.txt", "packed_job", "[6.0, 7.0, 1.0] [2.0, 1.0, 2.0]"),
        ("kernels-segments.txt", "attention_job", "[0.5, 0.5, 1.0] [0.25, 0.75, 1.0]"),
    ],
)
def test_a_list_with_offsets_still_serves_its_job(tmp_path, monkeypatch, listed, job, printed):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path))
    gpuscan.warm(from_file=RELEASED / "20aeee3" / listed)
    script = f"from tests.released.programs_20aeee3 import {job}; print({job}())"
    assert run_python(script, GPUSCAN_NO_BUILD=1).stdout.strip() == printed


@pytest.mark.parametrize(
    ("call", "passes", "positions", "warps"),
    [
        (f"cumsum --shape {2**21}", "kPersistent = true", 512, 2),
        (f"cumsum --shape {2**21 + 1}", "kPasses = 2", 1024, 2),
        (f"cumsum --shape {2**23}", "kPasses = 2", 1024, 2),
        (f"cumsum --shape {2**23 + 1}", "kPersistent = true", 2048, 8),
        (f"cumsum --shape {2**15} 256", "kPersistent = true", 128, 8),
        ("masked_sum", "kPasses = 2", 2048, 4),
        ("linear_recurrence", "kPasses = 2", 1024, 8),
    ],
)
def test_tuning_results_reach_the_calls_they_name(
    tmp_path, monkeypatch, capsys, call, passes, positions, warps
):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path))
    (tmp_path / "sm_89").mkdir()
    shutil.copy(RELEASED / "f09bba9" / "tuning.json", tmp_path / "sm_89")
    assert main(["render", *call.split(), "--arch", "sm_89"]) == 0
    source = capsys.readouterr().out
    tile = source.partition("TileShape<")[2].split(", ")
    assert passes in source and (int(tile[1]), int(tile[4])) == (positions, warps)
