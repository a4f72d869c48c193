"""The folder that `lightning-hstats check` puts on the `PYTHONPATH` of its command."""
