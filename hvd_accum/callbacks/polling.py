"""The schedule on which the ranks poll for a preemption signal between the batches of `fit`."""

import time

from ..optimizers.fit_step import FitStep
from .process_group import ProcessGroup

_POLL_INTERVAL_SECONDS = 2.0
#: Bounds the delay if the steps become slower. Shorter windows communicate only at their end.
_MAX_STEPS_BETWEEN_POLLS = 16


class PollSchedule:
    """Schedules a poll after each window, and within one that could outlast the grace period.

    A poll is a collective, so the ranks agree on its interval in steps.
    """

    def __init__(self, step: FitStep, group: ProcessGroup) -> None:
        self._step, self._group = step, group
        self._interval, self._last_time = 1, time.monotonic()

    def should_poll(self, step_count: int) -> bool:
        """Return whether to poll now.

        Call this after each call of the train function, which ran `step_count` steps.
        """
        previous_time, self._last_time = self._last_time, time.monotonic()
        pending_count = self._step.get_pending_count()
        if pending_count < step_count or self._group.is_single_rank:
            return True
        if pending_count % self._interval >= step_count:
            return False
        step_seconds = (self._last_time - previous_time) / step_count
        if seconds_by_rank := self._group.try_allgather("the step duration", step_seconds):
            interval = int(_POLL_INTERVAL_SECONDS / max(seconds_by_rank)) + 1
            self._interval = min(interval, _MAX_STEPS_BETWEEN_POLLS)
        return True
