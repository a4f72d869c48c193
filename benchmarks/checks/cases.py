"""All runs of the benchmark, by name. Importing a file registers its runs."""

from benchmarks.checks import equalities, fine_tuning  # noqa: F401
from benchmarks.checks.mistakes import MISTAKES
from benchmarks.checks.sound import SOUND

__all__ = ["MISTAKES", "SOUND"]
