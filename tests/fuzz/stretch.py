"""Repeats a piece of each input in the corpus many times, since only size shows quadratic work."""

import random

from tests.fuzz.targets import TARGETS
from tests.fuzz.trial import FINDINGS, Trial, for_each_target

STRETCHED_BYTES = 64 * 1024


def stretch(name, corpus, seconds, seed):
    trial = Trial(name, TARGETS[name], seconds / 3, "stretched")
    chance = random.Random(seed)
    found = [data for path in sorted(corpus.iterdir()) if (data := path.read_bytes())]
    while True:
        data = chance.choice(chance.choice([found, TARGETS[name].seeds]))
        start = chance.randrange(len(data))
        piece = data[start : start + chance.choice([1, 1, 2, 3, chance.randint(4, 40)])]
        rest = chance.choice([data[start:], b"!"])
        stretched = data[:start] + piece * (STRETCHED_BYTES // len(piece)) + rest
        # What is there after a crash in C is its cause.
        (FINDINGS / f"{name}-last").write_bytes(stretched)
        trial.run(stretched)


for_each_target(TARGETS, stretch)
