"""Which parameters of an equation the planner understands, and with which values.

Any other name or value leaves the equation to XLA. That goes for a new parameter that is None too:
what None means there is for a later JAX to say.
"""

from collections.abc import Callable, Mapping
from typing import Any

from jaxfuse.planner.refusal import Cause, Refusal, refusal

Understood = Mapping[str, Callable[[Any], bool]]


def understands(names: str = "", **only: Callable[[Any], bool]) -> Understood:
    """Every value of the parameters in `names`, and of the others `only` what passes a test."""
    return dict.fromkeys(names.split(), lambda _: True) | only


def is_none(value: Any) -> bool:
    return value is None


def not_understood(params: Mapping[str, Any], understood: Understood) -> Refusal | None:
    for name, value in params.items():
        if name not in understood or not understood[name](value):
            return refusal(Cause.UNKNOWN_PARAMETER, name=name, value=value)
    return None
