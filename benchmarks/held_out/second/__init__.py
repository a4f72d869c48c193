"""The second set of 40 sound runs."""
