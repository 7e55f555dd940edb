"""Coverage-guided fuzzing of small inputs, which fills the corpus."""

import atheris

from tests.fuzz.trial import FINDINGS, Trial, for_each_target

with atheris.instrument_imports(include=["faultbox"]):
    from tests.fuzz.targets import TARGETS


def explore(name, corpus, seconds, seed):
    trial = Trial(name, TARGETS[name], seconds * 2 / 3, "explored")
    options = [f"-seed={seed}", "-verbosity=0", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup([name, *options, str(corpus)], trial.run)
    atheris.Fuzz()


for_each_target(TARGETS, explore)
