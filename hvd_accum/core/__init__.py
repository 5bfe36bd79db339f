"""The accumulation algorithm. Start with `controller.py`."""
