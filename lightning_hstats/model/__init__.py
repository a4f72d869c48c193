"""Reading a model: what it is, what passes through it, and what extra passes show."""
