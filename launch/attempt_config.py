"""The settings of one attempt, which is one execution of mpirun."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class AttemptConfig:
    mpirun_command: list[str]
    environment: dict[str, str]
    #: The host of each rank.
    rank_hosts: list[str]
    #: The number of ranks that receive a save request: all, or under Hydra only rank 0.
    notified_rank_count: int
    #: Whether all ranks run on the launcher's host.
    is_local: bool
    start_timeout: float
    grace_seconds: float
    #: The seconds without a heartbeat after which a rank's host counts as failed.
    heartbeat_timeout: float
    #: Returns the value that `rank_hosts` would have if the job were restarted now.
    get_target_hosts: Callable[[], list[str]]
    #: Returns whether a host still has the slots that this attempt uses.
    is_host_available: Callable[[str], bool]
