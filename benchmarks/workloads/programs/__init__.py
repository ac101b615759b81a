"""Whole programs as each field writes them, with its libraries unchanged.

The `bench` extra brings the libraries. A program imports its own only when it is traced, so that
all others run without them. Gradients are taken inside the fused function.
"""

from benchmarks.workloads.programs import (
    array_functions,
    differential_equations,
    dynamic_programming,
    markov_chains,
    neural_fields,
    physics,
    recurrent_networks,
    reinforcement,
    sequence_layers,
    solvers,
    special_functions,
    state_space,
)

PROGRAMS = [
    *differential_equations.PROGRAMS,
    *solvers.PROGRAMS,
    *special_functions.PROGRAMS,
    *markov_chains.PROGRAMS,
    *state_space.PROGRAMS,
    *physics.PROGRAMS,
    *dynamic_programming.PROGRAMS,
    *array_functions.PROGRAMS,
    *recurrent_networks.PROGRAMS,
    *sequence_layers.PROGRAMS,
    *reinforcement.PROGRAMS,
    *neural_fields.PROGRAMS,
]
