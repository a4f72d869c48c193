"""A small GPT that trains on the English text of Python's own documentation, with one planted fault."""
