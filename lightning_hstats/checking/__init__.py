"""`lightning-hstats check`: the command, and what attaches the monitors in the processes that it starts."""
