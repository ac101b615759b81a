"""The benchmark's checks and bookkeeping."""

import contextlib
import json
import multiprocessing
import os
import threading
import types

import jax
import jax.numpy as jnp
import pytest

from benchmarks import charts, checks, programs, report, run, sweeps, trial, workloads
from benchmarks.jobs import Jobs
from common import run_python

COMPILED = """HloModule m

%fused_add (p: f32[65536]) -> f32[] {
  %p = f32[65536]{0} parameter(0)
  ROOT %negate.1 = f32[65536]{0} negate(%p)
}

ENTRY %main (x: f32[65536]) -> (f32[], f32[65536]) {
  %x = f32[65536]{0} parameter(0)
  %copy.3 = f32[65536]{0} copy(%x)
  %k = (f32[65536]{0}, f32[8]{0}) custom-call(%copy.3), custom_call_target="jaxfuse_launch"
  %y = f32[8]{0} get-tuple-element(%k), index=1
  %small_fusion = f32[8]{0} fusion(%y), kind=kLoop, calls=%other
  ROOT %input_reduce_fusion.2 = f32[] fusion(%x), kind=kInput, calls=%fused_add
}
"""


def test_every_workload_has_a_target():
    assert {w.name for w in workloads.WORKLOADS} == set(workloads.TARGETS)
    assert len(workloads.select([])) == 39


def test_every_program_has_a_target():
    names = [w.name for w in workloads.select(["programs"])]
    assert len(names) == 52
    assert sorted(names) == sorted(workloads.PROGRAM_TARGETS)
    everything = [w.name for w in workloads.select(["all"])]
    assert set(names) < set(everything) and len(set(everything)) == len(everything)


def test_programs_import_no_library_until_they_run():
    script = """
import sys
from benchmarks import charts, sweeps, workloads
needed = {name.partition(".")[0] for w in workloads.select(["programs"]) for name in w.needs}
print(*needed.intersection(sys.modules))
"""
    assert run_python(script) == ""


def test_skipping():
    _, selected = run.parse(["hmm", "--skip", "_32"])
    assert [w.name for w in selected] == ["hmm_forward_64"]


def test_filters():
    names = lambda *filters: [w.name for w in workloads.select(list(filters))]
    assert names("lif") == ["lif"]
    assert names("tree", "_4k", "_128k") == [
        "adamw_gpt2",
        "adamw_580_leaves",
        "softmax_4k",
        "softmax_128k",
    ]
    with pytest.raises(ValueError, match="no workload matches 'nonsense'"):
        names("nonsense")


def test_compiled_text_is_read():
    assert programs.count_kernels(COMPILED) == 1
    found = programs.large_xla_kernels(COMPILED)
    assert found == {"copy f32[65536]": 1, "input_reduce_fusion f32[]": 1}


def test_wrong_results_are_caught():
    (workload,) = workloads.select(["swiglu"])
    ones, counts = jnp.ones(1000), jnp.arange(1000)
    ok = lambda *pair: checks.compare(workload, *pair)["ok"]
    assert ok([ones + 1e-5, counts], [ones, counts])
    assert not ok([ones + 1e-3, counts], [ones, counts])
    assert not ok([ones.at[0].set(jnp.nan), counts], [ones, counts])
    assert not ok([ones, counts.at[5].set(0)], [ones, counts])


def test_a_program_is_judged_over_all_its_outputs():
    (program,) = workloads.select(["kalman_16"])
    ones, tiny, counts = jnp.ones(1000), jnp.full(1000, 1e-6), jnp.arange(1000)
    ok = lambda *pair: checks.compare(program, *pair)["ok"]
    assert ok([ones + 9e-4, counts], [ones, counts])
    assert not ok([ones + 2e-3, counts], [ones, counts])
    assert not ok([ones, counts.at[5].set(0)], [ones, counts])
    assert not ok([ones, tiny.at[0].set(jnp.nan)], [ones, tiny])
    assert not ok(ones.at[0].set(2), ones)  # no choice can flip in this one

    check = checks.compare(program, [ones, 2 * tiny], [ones, tiny])
    assert check["ok"] and check["worst_output_error"] == pytest.approx(1)
    halves = ones.astype(jnp.bfloat16)
    assert ok(halves + 0.01, halves) and not ok(halves + 0.03, halves)


@pytest.mark.parametrize(("name", "dtype"), [("random_poisson", int), ("random_gamma", float)])
def test_few_choices_may_flip(name, dtype):
    (program,) = workloads.select([name])
    ones = jnp.ones(4000, dtype)
    ok = lambda results: checks.compare(program, results, ones)["ok"]
    assert ok(ones.at[:3].set(9))
    assert not ok(ones.at[:5].set(9))
    if dtype is float:
        assert ok(ones + 9e-4) and not ok(ones + 2e-3)
        assert not ok(ones.at[0].set(jnp.nan))


def test_a_missing_library_fails_only_its_program(monkeypatch, capsys, untimed):
    needy = workloads.Workload("needy", "programs", abs, lambda d, s: (1,), needs=("not_there",))
    monkeypatch.setattr(workloads, "PROGRAMS", [needy])
    assert run.main(["needy", "--small"]) == 1
    assert "FAILED ModuleNotFoundError: No module named 'not_there'" in capsys.readouterr().out


@pytest.mark.slow
def test_jobs_feed_the_table_of_programs(tmp_path, untimed):
    names, out = ["nbody_32", "cumsum_drawdown"], tmp_path / "run.json"
    assert run.main([*names, "--small", "--jobs=2", "--seconds=0.001", f"--out={out}"]) == 0
    rows = json.loads(out.read_text())["rows"]
    assert list(rows) == names
    for row in rows.values():
        assert set(row["build_seconds"]) == set(row["peak_bytes"]) == {"jit", "jaxfuse"}

    tables = report.tables(report.load(tmp_path))
    assert "| `cumsum_drawdown` |" in tables["programs"] and "nbody_32" not in tables["loop"]
    assert "| Programs with loops, as users write them | 2 |" in tables["summary"]
    assert "Loops" not in tables["summary"]


def stand_in_trial(name):
    """Runs in a job's process, and misbehaves as its name says."""

    def measure(*_):
        return os._exit(4) if name == "dies measuring" else {"measured": name}

    if name == "dies compiling":
        os._exit(3)
    if name == "hangs":
        threading.Event().wait()
    workload = types.SimpleNamespace(name=name, family="chain")
    return types.SimpleNamespace(workload=workload, build_seconds={}, measure=measure)


def rows_of_one_job(names, timeout):
    selected = [types.SimpleNamespace(name=name, family="chain") for name in names]
    with contextlib.closing(Jobs(selected, stand_in_trial, 1, timeout)) as jobs:
        return dict(jobs.rows(0, 1))


@pytest.mark.slow
def test_a_job_that_dies_loses_no_other_row():
    rows = rows_of_one_job(["dies measuring", "sound", "dies compiling"], timeout=600)
    assert "ended with 3, asked to compile" in rows["dies compiling"]["failure"]
    assert "ended with 4, asked to measure" in rows["dies measuring"]["failure"]
    assert rows["sound"] == {"family": "chain", "measured": "sound"}


def test_a_job_that_hangs_is_stopped():
    assert "TimeoutError" in rows_of_one_job(["hangs"], timeout=0.1)["hangs"]["failure"]
    assert not multiprocessing.active_children()


def test_a_run_survives_a_failure_and_feeds_the_report(tmp_path, monkeypatch, untimed):
    broken = workloads.Workload("broken", "chain", jax.lax.sort, lambda d, s: (d.normal(),))
    monkeypatch.setattr(workloads, "WORKLOADS", [broken, *workloads.WORKLOADS])
    assert run.main(["broken", "biquad", "--small", "--out", str(tmp_path / "run.json")]) == 1
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert "failure" in rows["broken"]
    assert rows["biquad"]["checks"]["jaxfuse"]["ok"]

    marked = "before\n<!-- table: loop -->\nstale\n<!-- end table -->\nafter"
    page = report.fill(marked, report.tables(report.load(tmp_path)))
    assert "| `biquad` | 1,000,000 | 1,000,000 | 1.00x | 550 (missed) |" in page
    assert "stale" not in page


@pytest.mark.slow
@pytest.mark.usefixtures("untimed")
def test_sweeps_go_on_where_jit_is_too_slow(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "MOST_JIT_STEPS", 16)
    assert sweeps.main(["steps", "width", "--small", "--out", str(tmp_path / "sweeps.json")]) == 0
    found = json.loads((tmp_path / "sweeps.json").read_text())
    times = {name: set(row["times"]) for name, row in found["rows"].items()}
    assert times["steps: recurrence 16x1"] == {"jit", "jaxfuse", "associative_scan"}
    assert times["steps: recurrence 128x1"] == {"jaxfuse", "associative_scan"}
    assert times["width: periodic 32x32"] == {"jit", "jaxfuse"}
    charts.sweeps(found, ("steps", "width"), tmp_path / "sweeps.png")


def test_a_host_that_changes_its_speed_does_not_tip_a_tie():
    assert trial.speedup_in_turns([50, 50, 50, 80, 80], [50, 50, 80, 80, 80]) == 1
    assert trial.speedup_in_turns([900, 900], [90, 90, 50, 50, 50]) == 18
