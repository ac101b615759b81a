"""The ports to other libraries, and their place in the report."""

import contextlib
import importlib.util

import pytest

from benchmarks import report, run, workloads
from benchmarks.rivals import workers


def test_programs_get_one_torch_worker_and_no_other_jax_form(monkeypatch):
    options, selected = run.parse(["programs", "--rivals"])
    monkeypatch.setattr(importlib.util, "find_spec", lambda library: True)
    assert workers.plan(selected) == ([("torch", w.name) for w in selected], 1)
    assert not any(run.jax_rivals(options, w) for w in selected)


def test_no_port_runs_without_its_library(monkeypatch):
    selected = workloads.select(["programs", "chain"])
    monkeypatch.setattr(importlib.util, "find_spec", lambda library: None)
    assert workers.plan(selected)[0] == []


def program_row(**rival_is_right):
    right = {"jaxfuse": True} | rival_is_right
    return {
        "times": {name: {"us": 200} for name in ("jit", *right)},
        "checks": {name: {"ok": ok} for name, ok in right.items()},
    }


def test_the_table_shows_the_rivals_that_were_right():
    rows = {"alone": program_row(), "wrong": program_row(cuDNN=False), "failed": {"failure": ""}}
    run = {"rows": rows | {"right": program_row(cuDNN=True)}}
    _, _, *lines = report.tables({"rivals": run})["rivals"].splitlines()
    assert lines == ["| `right` | cuDNN | 200 | 200 | 1.00x |"]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_each_output_of_a_ported_program_is_right():
    labels = {
        "linen_lstm32_fwd": "cuDNN",
        "linen_lstm64_grad": "cuDNN",
        "eqx_gru64_grad": "cuDNN",
        "optax_ctc_grad": "torch CTC",
    }
    with contextlib.closing(workers.Workers(workloads.select(list(labels)), small=True)) as ports:
        for name, label in labels.items():
            row = {"times": {}, "checks": {}, "failed_rivals": {}}
            ports.measure(name, 0.001, row)
            assert not row["failed_rivals"]
            assert row["checks"][label]["worst_output_error"] < 1e-4
            assert row["times"][label]["us"] > 0
