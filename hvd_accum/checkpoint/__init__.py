"""Checkpoints of the training state of all ranks."""
