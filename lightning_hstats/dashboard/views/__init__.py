"""A file per view. Each has `TITLE`, `GUIDE` and `cards(runs, choices)`."""
