"""The replacement for `horovod.tensorflow.elastic`."""

from ..horovod_api.elastic import *  # noqa: F403
