"""The implementations of `distributed.engine.Engine`, which transfer and sum buffers."""
