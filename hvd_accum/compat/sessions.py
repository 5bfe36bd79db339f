"""The two patches of `tf.compat.v1.Session`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from .patches import Method, patch_method

#: The fed values of one `Session.run`, by `Tensor.ref()`.
FeedDict: TypeAlias = dict[object, np.ndarray]

_BASE_SESSION_CLASS = tf.compat.v1.Session.__base__

#: The sessions whose `run` is in progress.
_running_sessions: list[tf.compat.v1.Session] = []


def is_running_session_closed() -> bool:
    return any(session._closed for session in _running_sessions)


def pin_sessions(gpu_index: int) -> None:
    """Default the `visible_device_list` of each new session's `ConfigProto` to `gpu_index`.

    A session that is given a `ConfigProto` ignores `tf.config`.
    """

    def initialize_session(
        original: Method,
        session: tf.compat.v1.Session,
        target: str = "",
        graph: tf.Graph | None = None,
        config: tf.compat.v1.ConfigProto | None = None,
    ) -> None:
        if isinstance(config, tf.compat.v1.ConfigProto):
            config = tf.compat.v1.ConfigProto.FromString(config.SerializeToString())
            options = config.gpu_options
            options.visible_device_list = options.visible_device_list or str(gpu_index)
        original(session, target, graph, config)

    patch_method(_BASE_SESSION_CLASS, "__init__", initialize_session)


def patch_session_feeds(
    get_feeds: Callable[[tf.Graph, list[tf.Tensor | tf.Operation], FeedDict], list[tf.Tensor]],
) -> None:
    """Make each `Session.run` feed True to all of `get_feeds(graph, fetches, feed_dict)`."""

    def run_session(
        original: Method,
        session: tf.compat.v1.Session,
        handle: str | None,
        targets: list[tf.Operation],
        fetches: list[tf.Tensor],
        feed_dict: FeedDict,
        *args: Any,
    ) -> list[np.ndarray]:
        tensors = [] if handle else get_feeds(session.graph, [*targets, *fetches], feed_dict)
        feed_dict = {**feed_dict, **{tensor.ref(): np.array(True) for tensor in tensors}}
        _running_sessions.append(session)
        try:
            return original(session, handle, targets, fetches, feed_dict, *args)
        finally:
            _running_sessions.remove(session)

    patch_method(_BASE_SESSION_CLASS, "_do_run", run_session)
