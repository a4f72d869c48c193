"""Reading a user's model and batches: parts, tokens, hooks and the probe."""
