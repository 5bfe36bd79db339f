"""The replacement for `horovod.tensorflow.keras.elastic`."""

from ...horovod_api.elastic import *  # noqa: F403
