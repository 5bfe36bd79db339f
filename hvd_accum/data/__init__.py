"""Input pipelines that yield the same updates on any number of ranks."""
