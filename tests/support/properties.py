from hypothesis import HealthCheck, settings

# The same examples on every run, and no files left behind.
SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)
