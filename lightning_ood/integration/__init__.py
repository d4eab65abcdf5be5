"""A Lightning Trainer as a backend, its checkpoints, and its test and predict loops."""
