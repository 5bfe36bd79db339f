"""Losses over the examples of all ranks."""

from .whole_batch.contrastive import compute_contrastive_loss

__all__ = ["compute_contrastive_loss"]
