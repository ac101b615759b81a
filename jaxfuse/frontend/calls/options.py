"""The options of `fuse`, checked against the function's signature."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Selection:
    """Some arguments of a function, whether a call passes them by position or by name."""

    positions: tuple[int, ...] = ()
    names: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.positions or self.names)

    def mask(self, count: int, keywords: Iterable[str]) -> list[bool]:
        """For each of `count` positional arguments and then each keyword, whether it is chosen."""
        by_position = [i in self.positions or i - count in self.positions for i in range(count)]
        return by_position + [name in self.names for name in keywords]


@dataclass(frozen=True)
class Options:
    static: Selection = Selection()
    donated: Selection = Selection()
    jit: Mapping[str, Any] = field(default_factory=dict)  # the others of `jax.jit`, where given

    def __post_init__(self) -> None:
        both = [name for name in self.static.names if name in self.donated.names]
        both += [str(i) for i in self.static.positions if i in self.donated.positions]
        if both:
            raise ValueError(f"Argument {both[0]} cannot be both static and donated.")

    @property
    def need_own_jit(self) -> bool:
        """Whether they say something even within another trace, which only a `jit` can say."""
        return not self.jit.keys().isdisjoint(("in_shardings", "out_shardings", "compiler_options"))


def name_of(fun: Any) -> str:
    """The name by which a user knows a function, a partial of one or a callable object."""
    while not hasattr(fun, "__name__") and hasattr(fun, "func"):
        fun = fun.func
    return str(getattr(fun, "__name__", type(fun).__name__))


def parameters_of(fun: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fun).parameters.values())
    except ValueError:  # a built-in that declares no signature
        return [_Parameter("a", _Parameter.VAR_POSITIONAL), _Parameter("k", _Parameter.VAR_KEYWORD)]


def takes_any_keyword(fun: Callable[..., Any]) -> bool:
    return any(parameter.kind is _Parameter.VAR_KEYWORD for parameter in parameters_of(fun))


def positional_names(fun: Callable[..., Any], count: int) -> list[str]:
    """What to call the first `count` arguments of a function in a message."""
    names = [p.name for p in parameters_of(fun) if p.kind in _POSITIONAL][:count]
    return names + [f"args[{position}]" for position in range(len(names), count)]


def select(fun: Callable[..., Any], option: str, argnums: Any, argnames: Any) -> Selection:
    """Reads the options `<option>_argnums` and `<option>_argnames`."""
    positions = _as_tuple(argnums, int, f"{option}_argnums")
    names = _as_tuple(argnames, str, f"{option}_argnames")
    if not positions and not names:
        return Selection()
    parameters = parameters_of(fun)
    kinds = {parameter.kind for parameter in parameters}
    count = sum(parameter.kind in _POSITIONAL for parameter in parameters)
    known = [parameter.name for parameter in parameters if parameter.kind in _NAMED]
    for position in positions:
        if not -count <= position < count and _Parameter.VAR_POSITIONAL not in kinds:
            raise ValueError(
                f"{option}_argnums holds {position}, but {name_of(fun)} takes {count} positional "
                f"argument{'' if count == 1 else 's'}."
            )
    for name in names:
        if name not in known and _Parameter.VAR_KEYWORD not in kinds:
            raise ValueError(
                f"{option}_argnames holds {name!r}, but {name_of(fun)} takes no argument of that "
                f"name. It takes: {', '.join(known) or 'none'}."
            )
    for position, parameter in enumerate(parameters):
        is_chosen = position in positions or parameter.name in names
        if is_chosen and parameter.kind is _Parameter.POSITIONAL_OR_KEYWORD:
            positions, names = (*positions, position), (*names, parameter.name)
    return Selection(tuple(sorted(set(positions))), tuple(sorted(set(names))))


def _as_tuple(value: Any, kind: type, option: str) -> tuple[Any, ...]:
    if value is None:
        return ()
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, kind) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{option} must be one {kind.__name__} or several, not {value!r}.")
    return items
