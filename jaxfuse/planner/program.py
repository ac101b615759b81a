"""The planner's stages, in order."""

from typing import Any

from jaxfuse.planner.graph import verifier
from jaxfuse.planner.graph.nodes import Graph, Var
from jaxfuse.planner.loops import map_loops
from jaxfuse.planner.partition.groups import Partition, Unit
from jaxfuse.planner.partition.materialize import Materialization
from jaxfuse.planner.partition.profit import left_to_xla
from jaxfuse.planner.partition.ties import tied_to_loops, with_tied_groups
from jaxfuse.planner.read.function import read_function
from jaxfuse.planner.refusal import Refusal
from jaxfuse.planner.regions.factorizations import map_factorizations
from jaxfuse.planner.regions.running import map_running
from jaxfuse.planner.rewrite.contract import finished
from jaxfuse.planner.rewrite.marginals import with_marginals
from jaxfuse.planner.sequence.in_place import choose_aliases
from jaxfuse.planner.sequence.sequencer import sequence
from jaxfuse.planner.sequence.steps import Program
from jaxfuse.planner.setting import Setting, Target


def plan_program(jaxpr: Any, name: str, setting: Setting, target: Target) -> Program:
    graph = _checked("read_function", read_function(jaxpr, target.platform))
    graph = _checked("map_loops", map_loops(graph, target))
    graph = _checked("map_factorizations", map_factorizations(graph, target))
    graph = _checked("map_running", map_running(graph, setting, target))
    graph = _checked("finished", finished(graph))
    graph = _checked("with_marginals", with_marginals(graph, target.gpu))
    partition, refusals = _divide(graph, setting, target)
    steps = sequence(graph, partition, refusals, name, target)
    choose_aliases(graph, steps, setting)
    return Program(graph, tuple(steps))


def _checked(stage: str, graph: Graph) -> Graph:
    verifier.check(stage, verifier.faults_in(graph.nodes, graph.outputs, graph.inputs))
    return graph


def _divide(
    graph: Graph, setting: Setting, target: Target
) -> tuple[Partition, dict[Unit, Refusal]]:
    """The groups, and why some of them are left to XLA. Nearly always in one round."""
    pinned: set[Var] = set()
    while True:
        partition = Partition(Materialization(graph, target.gpu, pinned), target.gpu)
        refusals = with_tied_groups(
            graph, partition, left_to_xla(graph, partition, setting, target)
        )
        tied = tied_to_loops(graph, partition, refusals)
        if tied <= pinned:
            return partition, refusals
        pinned |= tied
