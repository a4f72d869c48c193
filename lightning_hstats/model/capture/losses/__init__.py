"""Each token's loss in a pass: read where the step has it, else scored from its logits, else by running the head."""
