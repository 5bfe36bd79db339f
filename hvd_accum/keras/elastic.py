"""The replacement for `horovod.keras.elastic`."""

from ..horovod_api.elastic import *  # noqa: F403
