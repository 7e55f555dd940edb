from hypothesis import HealthCheck, settings

# The same examples in every run, and no clock in any verdict.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
