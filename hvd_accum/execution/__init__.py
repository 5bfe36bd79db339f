"""The code that runs the core in each execution mode. `dispatch.py` selects the mode.

| Mode | Micro-step counter | File |
|---|---|---|
| Eager code, `fit`, `compiled_step` | A Python integer | `host.py`, `step_function.py` |
| A user's `tf.function`, or a session | A variable and a conditional | `graph.py` |
"""
