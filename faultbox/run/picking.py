"""Answers a test's choices from its leaf."""

from collections.abc import Sequence

from faultbox.model.errors import SpecError, did_you_mean
from faultbox.model.leaves import Leaf, LeafSplit


class Picker:
    def __init__(self, leaf: Leaf) -> None:
        self._picks = dict(leaf.picks)
        self.unmet = list(leaf.unplanned)

    def choose(self, choice: str, labels: Sequence[str]) -> int:
        self.unmet = [each for each in self.unmet if each != choice]
        if len(labels) == 1:
            return 0
        if choice not in self._picks:
            raise LeafSplit(choice, labels)
        label = self._picks[choice]
        if label not in labels:
            raise SpecError(
                f'the choice "{choice}" has no option "{label}"', did_you_mean(label, labels)
            )
        return labels.index(label)
