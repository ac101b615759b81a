"""Flax linen modules as arguments. Flax is touched only if the user has imported it."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

Run = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


def is_module(value: Any) -> bool:
    linen = sys.modules.get("flax.linen")
    return linen is not None and isinstance(value, linen.Module)


def is_bound(value: Any) -> bool:
    """Whether a value is a module that has variables, as `self` has within `apply`."""
    return is_module(value) and value.scope is not None


def settings_of(module: Any) -> dict[str, Any]:
    """The fields of an unbound module, without Flax's own records."""
    names = [field.name for field in dataclasses.fields(module) if field.name != "parent"]
    return {name: getattr(module, name, None) for name in names}


def reject_bound(value: Any) -> None:
    if is_bound(value):
        raise TypeError(
            f"jaxfuse cannot follow the variables of this bound {type(value).__name__}. Pass the "
            "module to the fused function as an argument of its own, not inside another one, or "
            "use a function that calls `module.apply(variables, ...)`."
        )


def call_lifted(
    run: Run, body: Callable[..., Any], owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Does `run(body, owner, args, kwargs)` where some arguments are bound modules.

    Flax's lifting, on which `nn.remat` is built too, turns their variables and random streams into
    plain inputs and outputs, and stores what the function creates or updates.
    """
    transforms, lift = sys.modules["flax.linen.transforms"], sys.modules["flax.core.lift"]
    slots = {"": owner} | dict(enumerate(args)) | kwargs
    modules = {slot: value for slot, value in slots.items() if is_bound(value)}

    def fill(values: dict[Any, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        positional = tuple(values[position] for position in range(len(args)))
        return values[""], positional, {name: values[name] for name in kwargs}

    @functools.wraps(body)  # Flax reads the name, and whether the method is compact
    def method(*clones: Any, others: Callable[[], dict[Any, Any]]) -> Any:
        owner, args, kwargs = fill(others() | dict(zip(modules, clones, strict=True)))
        return body(owner, *args, **kwargs)

    def transform(scoped: Callable[..., Any]) -> Any:
        def inner(make_scopes: Any, repack: Any, variables: Any, rngs: Any, *rest: Any) -> Any:
            @functools.wraps(body)
            def pure(state: Any, /, *args: Any, **kwargs: Any) -> Any:
                scopes = make_scopes(*state[1:])
                others = {"": state[0]} | dict(enumerate(args)) | kwargs
                return scoped(scopes, *rest, others=lambda: others), repack(scopes)

            owner, args, kwargs = fill(slots | dict.fromkeys(modules))
            return run(pure, (owner, variables, rngs), args, kwargs)

        return lift.pack(inner, (True,), (True,), (True,), name="fuse")

    return transforms.lift_transform(transform, method)(*modules.values())
