"""Digests come from structure and bits."""

import numpy as np
import pytest

from jaxfuse.runtime.hashing import digest


def test_values_that_join_to_the_same_text_differ():
    values = [("ab", "c"), ("a", "bc"), (("a",), "bc"), (("a", "bc"),), (1,), ("1",), (b"1",), ()]
    assert len({digest(*parts) for parts in values}) == len(values)


def test_an_integer_counts_by_its_value():
    assert digest(np.int64(3)) == digest(3)


def test_a_value_that_is_known_only_by_its_text_is_refused():
    with pytest.raises(TypeError):
        digest(np.float32(0.1))
