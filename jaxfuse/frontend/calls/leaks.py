"""Takes the tracers that a function has stored in static objects out again.

Only the function can have put a tracer of its trace there. Any other change may be another
thread's or a signal handler's, so it stays.
"""

from typing import Any

from jaxfuse import compat
from jaxfuse.frontend.calls import objects
from jaxfuse.frontend.calls.objects import Contents
from jaxfuse.frontend.calls.snapshot import Snapshot, describe_entry


def take_back_tracers(snapshot: Snapshot) -> str | None:
    """Gives each entry that holds a tracer of the current trace its earlier value, or removes it.

    Describes the first such entry, if there is one.
    """
    earlier = {id(owner): before for owner, before in snapshot.mutable}
    found = [_take_back(owner, earlier) for owner, _ in snapshot.mutable]
    return next(filter(None, found), None)


def _take_back(owner: Any, earlier: dict[int, Contents]) -> str | None:
    def holds_tracer(part: Any) -> bool:
        # Not through another owner: a job that points back at its server holds none of its tracers.
        return any(map(compat.is_of_current_trace, objects.reachable(part, earlier)))

    before, now = earlier[id(owner)], objects.contents(owner)
    changed = objects.changed_keys(before, now)
    leaks = [key for key in changed if key in now and holds_tracer(now[key])]
    if isinstance(owner, objects.SEQUENCES):
        before = _overwritten_items(before, changed, leaks)
    for key in reversed(leaks):
        new, old = now[key], before.get(key)
        if type(new) is type(old) and id(old) in earlier:
            # Another thread may have made this copy, as by `jobs = [*jobs, job]`.
            _take_back(new, earlier | {id(new): earlier[id(old)]})
        elif key in before:
            objects.assign(owner, key, old)
        elif isinstance(owner, objects.SEQUENCES):
            _remove_item(owner, new)
        else:
            objects.remove(owner, key)
    return describe_entry(owner, leaks[0]) if leaks else None


def _overwritten_items(before: Contents, changed: list[int], leaks: list[int]) -> Contents:
    """The items of a list that tracers are known to have replaced: no other has moved.

    At the end that is never known. `[job]` also becomes `[x]` if another thread takes the job.
    """
    if any(index in before for index in set(changed).difference(leaks)):
        return {}
    last_in_place = max(before.keys() - changed, default=0)
    return {index: before[index] for index in leaks if index < last_in_place}


def _remove_item(items: Any, item: Any) -> None:
    """By identity, and from the end, since another thread may be taking items from the front."""
    for index in reversed(range(len(items))):
        if index < len(items) and items[index] is item:
            del items[index]
            return
