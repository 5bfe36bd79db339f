"""The log, the counters of `stats()`, and the timeline."""
