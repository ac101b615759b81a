"""The verifier that runs between the planner's stages finds what a stage could get wrong."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxfuse import JaxfuseError
from jaxfuse.planner import program
from jaxfuse.planner.setting import Setting, Target


def function(x):
    return lax.scan(lambda h, _: (jnp.sin(h) + x, h), jnp.cos(x), length=20)[1]


def out_of_order(nodes):
    return nodes[::-1]


def without_its_result(nodes):
    return nodes[:-1]


def defined_twice(nodes):
    return [nodes[0], *nodes]


def with_half_a_body(nodes):
    return [*nodes[:-1], replace(nodes[-1], body=nodes[-1].body[1:])]


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (out_of_order, "scan uses an array that is not defined before it"),
        (without_its_result, "a result is never defined"),
        (defined_twice, "a result of cos has another definition"),
        (with_half_a_body, "add uses an array that is not defined before it"),
    ],
)
def test_the_stage_and_the_fault_are_named(monkeypatch, spoil, fault):
    monkeypatch.setattr(program, "map_loops", lambda g, _: replace(g, nodes=spoil(g.nodes)))
    with pytest.raises(JaxfuseError, match=f"`map_loops`: {fault}"):
        program.plan_program(jax.make_jaxpr(function)(jnp.ones(9)), "f", Setting(), Target())
