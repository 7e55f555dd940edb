"""A test splits into one leaf for each combination of its choices."""

import re
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

MOST_LEAVES = 10_000
_LONGEST_LABEL = 40

# For each choice that was met, in order: its name, and the label of the option taken.
Picks = tuple[tuple[str, str], ...]


class Leaf(msgspec.Struct, frozen=True):
    """Its name holds all that is needed to run it again."""

    test: str
    picks: Picks = ()
    # Why it need not run, if that is known from its choices alone.
    pruned: str = ""
    # The choices that only the user's word puts in it. It cannot pass without meeting them.
    unplanned: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str) -> "Leaf":
        test, _, inside = name.removesuffix("]").partition("[")
        pairs = (each.partition("=") for each in inside.split(",") if each)
        return cls(test, tuple((choice, label) for choice, _, label in pairs))

    @property
    def name(self) -> str:
        inside = ",".join(f"{choice}={label}" for choice, label in self.picks)
        return f"{self.test}[{inside}]" if inside else self.test

    def children(self, choice: str, labels: Sequence[str]) -> list["Leaf"]:
        return [replace(self, picks=(*self.picks, (choice, label)), pruned="") for label in labels]


class LeafSplit(Exception):  # noqa: N818 (the runner starts once for each option)
    """A test has met a choice for which its leaf has no pick."""

    def __init__(self, choice: str, labels: Sequence[str]) -> None:
        super().__init__(choice, labels)
        self.choice = choice
        self.labels = tuple(labels)


def label_of(text: str) -> str:
    """Text that can stand in a leaf's name."""
    return re.sub(r"[^\w.:/%+-]+", "_", text).strip("_")[:_LONGEST_LABEL]


def distinct_labels(texts: Sequence[str]) -> list[str]:
    """The options' own texts, or their positions where those would not tell them apart."""
    labels = [label_of(text) for text in texts]
    is_clear = all(labels) and len(set(labels)) == len(labels)
    return labels if is_clear else [str(position) for position in range(len(labels))]
