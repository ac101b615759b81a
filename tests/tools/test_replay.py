"""The tool that diffs the plans and CUDA of two versions."""

import pytest

from benchmarks import replay, workloads
from jaxfuse.ir.ops import OPS
from jaxfuse.planner.rules import arithmetic


def test_it_shows_what_a_change_does(tmp_path, monkeypatch, capsys):
    selected, (old, new) = workloads.select(["swiglu", "hash32"]), (tmp_path / "a", tmp_path / "b")
    replay.dump(selected, old)
    monkeypatch.setattr(arithmetic, "OPS", OPS | {"logistic": OPS["tanh"]})
    replay.dump(selected, new)
    assert replay.main(["diff", str(old), "swiglu", "hash32", "--against", str(old)]) == 0
    assert replay.main(["diff", str(old), "swiglu", "hash32", f"--against={new}", "--show=cu"]) == 1
    shown = capsys.readouterr().out
    assert "swiglu: plan, cu" in shown and "jf::tanh" in shown and "1 of 2 programs" in shown


def test_a_name_that_is_no_commit_is_an_error():
    with pytest.raises(SystemExit, match="neither a folder nor a commit"):
        replay.main(["diff", "no-such-commit", "swiglu"])
