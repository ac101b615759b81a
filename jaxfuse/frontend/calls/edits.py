"""A function's changes to one container or pytree, to be repeated on the caller's.

An edit writes only the entries that the function changed, so the rest keep what other threads
wrote during the call.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from jaxfuse.frontend.calls import objects
from jaxfuse.frontend.calls.objects import Contents


@dataclass(frozen=True)
class Edit:
    assigned: tuple[Any, ...]  # keys, attributes, or positions in a list as it was
    removed: tuple[Any, ...]  # likewise
    inserted: tuple[int | None, ...] = ()  # positions in the list as it will be; None is its end

    def fits(self, owner: Any, at_call: Contents) -> bool:
        """Whether the items of a list that it overwrites or removes are still where they were."""
        now = objects.contents(owner)
        return set(objects.changed_keys(at_call, now)).isdisjoint((*self.assigned, *self.removed))

    def apply(self, owner: Any, parts: Sequence[Any]) -> None:
        """`parts` are the values to assign, and then those to insert."""
        count = len(self.assigned)
        for key, part in zip(self.assigned, parts[:count], strict=True):
            objects.assign(owner, key, part)
        for key in reversed(self.removed):
            objects.remove(owner, key)
        for position, part in zip(self.inserted, parts[count:], strict=True):
            if position is None:
                owner.append(part)
            else:
                owner.insert(position, part)


def find_edit(owner: Any, before: Contents, stale: Collection[Any]) -> tuple[Edit, list[Any]]:
    """What has become of an owner's contents, and the parts to apply that with.

    The entries at the `stale` keys are written even if they are the same objects as before.
    """
    after = objects.contents(owner)
    if isinstance(owner, objects.SEQUENCES):
        old = [None if index in stale else id(item) for index, item in before.items()]
        return _edit_of_list(old, list(after.values()))
    changed = {*objects.changed_keys(before, after), *stale}
    assigned = tuple(key for key in after if key in changed)
    removed = tuple(key for key in before if key not in after)
    return Edit(assigned, removed), [after[key] for key in assigned]


def _edit_of_list(old: list[int | None], items: list[Any]) -> tuple[Edit, list[Any]]:
    new: list[int | None] = [id(item) for item in items]
    assigned: dict[int, Any] = {}
    removed: list[int] = []
    inserted: list[tuple[int | None, Any]] = []
    for kind, start, stop, new_start, new_stop in SequenceMatcher(None, old, new).get_opcodes():
        if kind == "equal":
            continue
        shared = min(stop - start, new_stop - new_start)
        assigned.update((start + n, items[new_start + n]) for n in range(shared))
        removed += range(start + shared, stop)
        for position in range(new_start + shared, new_stop):
            inserted.append((None if stop == len(old) else position, items[position]))
    edit = Edit(tuple(assigned), tuple(removed), tuple(position for position, _ in inserted))
    return edit, [*assigned.values(), *(item for _, item in inserted)]
