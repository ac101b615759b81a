"""The order in which a team's thread computes its values. The compiler largely keeps to it.

One value after the other, each with all that it needs, is a poor order for two kinds of work that
a team's thread has much of. Both functions take and give values after their operands.
"""

from collections.abc import Callable, Iterator, Sequence

from jaxfuse.ir.values import Apply, Load, SharedBuffer, Value, postorder

_SIDE_BY_SIDE = 8  # calls that share one branch to their slow path
_WINDOW = 256  # values, within which they are looked for


def with_fast_paths_together(values: Sequence[Value]) -> list[Value]:
    """Each division of a sum's terms would else have a branch, which nothing can overlap."""
    left, ordered = dict.fromkeys(values), list[Value]()
    for number, value in enumerate(values):
        if value not in left:
            continue
        calls = list(_alike(value, values[number : number + _WINDOW], left.__contains__))
        operands = (operand for call in calls for operand in call.operands)
        for each in (*filter(left.__contains__, postorder(operands, left.__contains__)), *calls):
            del left[each]
            ordered.append(each)
    return ordered


def _alike(
    first: Value, window: Sequence[Value], is_left: Callable[[Value], bool]
) -> Iterator[Value]:
    """A value and, if it has a fast path, some calls of its op that do not need each other."""
    if not isinstance(first, Apply) or first.dtype not in first.op.fast_dtypes:
        yield first
        return
    waiting: set[Value] = set()
    count = 0
    for value in filter(is_left, window):
        if not waiting.isdisjoint(value.operands):
            waiting.add(value)
        elif isinstance(value, Apply) and value.op is first.op and count < _SIDE_BY_SIDE:
            waiting.add(value)
            count += 1
            yield value


def with_shared_loads_used_up(values: Sequence[Value]) -> list[Value]:
    """The four gates of an LSTM take each element of `h` in turn, so that it can be let go.

    One whole product after the other would keep all of `h` in registers that the weights need.
    """
    left, ordered = dict.fromkeys(values), list[Value]()
    users: dict[Value, list[Value]] = {}
    for value in values:
        for load in filter(_is_shared, value.operands if _is_plain(value) else ()):
            users.setdefault(load, []).append(value)
    if not users:
        return list(values)

    def is_ready(value: Value) -> bool:
        missing = (operand for operand in value.operands if operand in left)
        return all(_is_shared(x) and left.keys().isdisjoint(x.operands) for x in missing)

    # A load comes just before its first user, so that this one has set the pace for the others.
    for first in (*(value for value in values if value not in users), *users):
        queue = [first]
        for value in queue:
            if value in left and (value is first or is_ready(value)):
                for each in filter(left.__contains__, list(postorder([value], left.__contains__))):
                    del left[each]
                    ordered.append(each)
                queue += (user for operand in value.operands for user in users.get(operand, ()))
    return ordered


def _is_shared(value: Value) -> bool:
    return isinstance(value, Load) and isinstance(value.buffer, SharedBuffer)


def _is_plain(value: Value) -> bool:
    return isinstance(value, Apply) and value.dtype not in value.op.fast_dtypes
