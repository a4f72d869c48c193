"""The first set of 40 sound runs."""
