"""parallel: checks its arguments, and settles the order in which the branches start."""

from itertools import islice, permutations

from faultbox.model.errors import SpecError
from faultbox.model.leaves import MOST_LEAVES
from faultbox.spec.calls import Builtin, Call
from faultbox.spec.topics.choices import split

MOST_BRANCHES = 64


def _parallel(call: Call) -> list[int]:
    live, given = call.live, call.bind("branches", keywords=("interleavings",))
    kinds = given.items("branches", str)
    if not 1 <= len(kinds) <= MOST_BRANCHES or set(kinds) != {"function"}:
        raise SpecError(
            f"parallel() takes from 1 to {MOST_BRANCHES} functions",
            "Give each branch without calling it, or write lambda: before the call.",
        )
    wanted = given.get("interleavings", object, 1)
    if wanted != "all" and (type(wanted) is not int or wanted < 1):
        raise SpecError(f'parallel(): interleavings= is a positive number or "all", not {wanted!r}')
    if wanted == 1:
        return live.start_order(f"parallel {call.location and call.location.file}", len(kinds))
    count = min(wanted, MOST_LEAVES + 1) if isinstance(wanted, int) else MOST_LEAVES + 1
    orders = list(islice(permutations(range(len(kinds))), count))
    _, position = split(call, "order", ["-".join(map(str, order)) for order in orders])
    return list(orders[position])


BUILTINS: dict[str, Builtin] = {"parallel": _parallel}
