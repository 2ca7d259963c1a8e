"""The committed timings and coefficients agree, and the fitter recovers a known model."""

import statistics

import pytest

from gpuscan.backends.cuda import cost
from gpuscan.backends.cuda.walks import Walk
from tools.cost_model import data, fit, measure


@pytest.fixture(scope="module")
def groups():
    return data.read(data.FILE)[::5]


def test_the_model_predicts_the_committed_timings(groups):
    errors = [error for group in groups for error in fit.log_errors(fit.timed(group), cost.FITTED)]
    assert len(errors) > 1000 and statistics.median(map(abs, errors)) < 0.1


def test_the_planner_chooses_tiles_that_were_measured_to_be_quick(groups):
    slowdowns = fit.slowdowns_of_chosen_tiles(groups)
    assert len(slowdowns) > 0.9 * len(groups), "measure again; see tools/cost_model"
    assert statistics.geometric_mean(slowdowns) < 1.03


def test_the_fit_recovers_the_coefficients_that_made_the_times(groups):
    truth = cost.FITTED._replace(bandwidth_share=0.5)
    calls = [
        [row._replace(microseconds=row.estimate(truth)) for row in fit.timed(group)]
        for group in groups[::12]
    ]
    found = fit.fitted(calls, start=cost.FITTED)
    assert statistics.median(abs(e) for rows in calls for e in fit.log_errors(rows, found)) < 0.03
    assert found.bandwidth_share == pytest.approx(0.5, rel=0.1)


def test_a_new_time_replaces_only_that_of_its_own_card(tmp_path):
    groups = data.read(data.FILE)
    first, last = groups[0], groups[-1]._replace(call=groups[0].call, times=groups[0].times)
    assert first.backend != last.backend
    again = first._replace(times=dict.fromkeys(first.times, 1.0))
    data.write(tmp_path / "timings", [first, last, again])
    assert [group[1:] for group in data.read(tmp_path / "timings")] == [again[1:], last[1:]]


def test_the_chosen_tile_is_among_those_measured(groups):
    for call, backend, _ in groups[::6]:
        plans = measure.plans_for(call, backend, with_general=True)
        chosen = backend.plan(*call).kernel
        assert next(iter(plans.values())).kernel == chosen or isinstance(
            chosen.variant.settings, Walk
        )
        assert len({plan.kernel for plan in plans.values()}) > 1


@pytest.mark.gpu
def test_measuring_times_each_tile(groups):
    (group,) = measure.measure([groups[0].call])
    assert len(group.times) > 1 and all(1 < time < 1e4 for time in group.times.values())
