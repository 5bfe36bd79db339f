"""Steps that run once on the whole batch, with the micro-batches inside the model call."""
