"""Extra passes through the model, each a transaction that is undone."""
