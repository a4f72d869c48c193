"""Two held-out sets of sound training runs. A language model wrote them without sight of the checks."""
