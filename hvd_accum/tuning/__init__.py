"""Profiling and throughput prediction for choosing K, the aggregation frequency."""
