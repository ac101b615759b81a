"""The benchmark's checks and bookkeeping."""

import json

import jax
import jax.numpy as jnp
import pytest

from benchmarks import checks, programs, report, run, workloads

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
