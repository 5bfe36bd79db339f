"""Type aliases that the modules of the core share."""

from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

#: An arbitrary nest of ops, tensors and None, to pass to `control_dependencies`.
OpNest: TypeAlias = Any
#: A value of a state dict, which `to_array` converts to a NumPy array.
ArrayValue: TypeAlias = "tf.Tensor | np.ndarray"
#: A `data.cursor.DataCursor`, or None. `data` is a higher layer, which the core must not import.
DataCursorLike: TypeAlias = Any
