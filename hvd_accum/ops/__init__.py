"""Collectives as TensorFlow ops, with their bucketing and execution order."""
