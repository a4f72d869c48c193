"""The work on whole states and logits, in torch or fused in Triton. None of it waits for the device."""
