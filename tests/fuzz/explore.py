"""Coverage-guided fuzzing of small inputs, which fills the corpus."""

import random
import re

import atheris

from tests.fuzz.trial import FINDINGS, Trial, for_each_target

with atheris.instrument_imports(include=["faultbox"]):
    from tests.fuzz.targets import TARGETS

_WORD = re.compile(rb'"[^"\n]*"|[\w.$/-]+')
_AWKWARD = rb"""
    null true [] {} [[]] {"a":{}} "" 0 -1 1.5 1e999 18446744073709551616 "\ud800" "\u0000" "\n"
    "0001-01-01T00:00:00" "9999-12-31T23:59:59-23:59" "${A_KEY}" "~a" ".." "/" NaN
""".split()


def mutate(data, longest, seed):
    """Changing bytes nearly always breaks a text's syntax, so half the time a word is swapped."""
    chance, words = random.Random(seed), list(_WORD.finditer(data))
    if not words or chance.random() < 0.5:
        return atheris.Mutate(data, longest)
    old = chance.choice(words)
    new = chance.choice([chance.choice(words)[0], chance.choice(_AWKWARD)])
    return (data[: old.start()] + new + data[old.end() :])[:longest]


def explore(name, corpus, seconds, seed):
    trial = Trial(name, TARGETS[name], seconds * 2 / 3, "explored")
    options = [f"-seed={seed}", "-verbosity=0", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup([name, *options, str(corpus)], trial.run, custom_mutator=mutate)
    atheris.Fuzz()


for_each_target(TARGETS, explore)
