"""What a model and its batches are: its parts, its residual stream, and the tokens, padding and targets."""
