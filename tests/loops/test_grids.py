"""Teams of many blocks: their results, and how often they wait for each other."""

import pytest

from jaxfuse.ir.hierarchy import Scope
from loops.grid_programs import GRADIENTS, PROGRAMS
from loops.loop_checks import assert_all_loops_fuse, loop_plans

ALL = PROGRAMS | {f"grad_{name}": program for name, program in GRADIENTS.items()}


@pytest.mark.parametrize("name", ALL)
def test_results(backend, launches, with_grid, name):
    function, make, size = ALL[name]
    with_grid()
    assert_all_loops_fuse(launches, function, *make(size))
    assert all(plan.scope is Scope.GRID for plan in loop_plans(launches))
