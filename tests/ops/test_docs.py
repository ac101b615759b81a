"""The pages that are made from the op table and from measurements."""

import numpy as np

from benchmarks import ulps
from ops import op_docs


def test_the_page_of_ops_is_current():
    assert op_docs.PAGE.read_text() == op_docs.render(), "run: python tests/ops/op_docs.py"


def test_errors_are_counted_in_ulps():
    largest = np.finfo(np.float32).max
    got = np.float32([1, 1 + 2**-22, 2**-149, np.inf, np.nan, np.nan, 1, largest])
    truth = np.array([1 + 2**-24, 1, 0, 1e300, np.nan, 1, np.nan, np.inf])
    assert ulps.ulp_errors(got, truth).tolist() == [0.5, 2, 1, 0, 0, np.inf, np.inf, 1]


def test_the_table_of_errors_replaces_the_last_one():
    def report(error):
        row = {"exp": {"jaxfuse": {"ulps": error}, "jit": {"ulps": None}}}
        return {"device": "GPU", "jax": "0", "samples": 8, "errors": {"float32": row}}

    page = ulps.DOCS.read_text()
    rewritten = ulps.with_table(ulps.with_table(page, report(3.0)), report(0.5))
    assert "| `exp` | 0.50 | NaN |\n<!-- ulps:end -->" in rewritten
    assert rewritten == ulps.with_table(page, report(0.5))
