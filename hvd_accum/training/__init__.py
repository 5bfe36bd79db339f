"""The patches of Keras. `patches.py` lists them, and `wrapper.py` has the control flow."""
