"""Stored records as runs: restarts joined into one history, its tables, and the verdict on it."""

from lightning_hstats.records.reading.runs import History, Run, Runs, read_run, read_runs

__all__ = ["History", "Run", "Runs", "read_run", "read_runs"]
