"""What `Stability` measures: attention logits, the load of experts, and the size of weights and updates."""
