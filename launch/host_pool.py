"""The selection of hosts for each attempt, from a fixed list or from host discovery."""

import collections
import math
import time
from collections.abc import Callable

from .console import log_message
from .discovery import HostDiscovery
from .errors import LaunchError
from .flags import Options
from .hosts import MAX_RANKS, HostSlots, assign_ranks

_MAX_FAILURES_PER_HOST = 3
#: The failure counts are reset if an attempt ran for longer than this.
_FAILURE_RESET_SECONDS = 600.0


class HostPool:
    """The hosts of a job of fixed size."""

    is_elastic = False

    def __init__(self, size: int, hosts: HostSlots) -> None:
        self._rank_hosts = assign_ranks(size, hosts)

    def get_target_hosts(self) -> list[str]:
        """Return the host of each rank for an attempt that would start now."""
        return self._rank_hosts

    def is_host_available(self, host: str) -> bool:
        """Return whether `host` still has the slots that the current attempt uses."""
        return True

    def wait_for_hosts(self, is_stopped: Callable[[], bool]) -> list[str]:
        """Wait for enough slots and return the host of each rank, or [] if the job must end."""
        return [] if is_stopped() else self._rank_hosts

    def record_failure(self, host: str | None) -> bool:
        """Count a failure on `host` (None if unknown), and return whether to restart the job."""
        return True


class ElasticHostPool(HostPool):
    """The discovered hosts, without those that are blacklisted after repeated failures."""

    is_elastic = True

    def __init__(self, options: Options, discovery: HostDiscovery) -> None:
        self._options, self._discovery = options, discovery
        self._min_size = options.min_np or options.num_proc
        self._max_size = options.max_np or MAX_RANKS
        if not self._min_size <= options.num_proc <= self._max_size:
            raise LaunchError(
                f"-np must be between --min-np and --max-np ({self._min_size} and "
                f"{self._max_size}), got {options.num_proc}"
            )
        self._cooldown_range = options.blacklist_cooldown_range
        if self._cooldown_range and self._cooldown_range[0] > self._cooldown_range[1]:
            first, second = self._cooldown_range
            raise LaunchError(
                f"--blacklist-cooldown-range takes the minimum first, got {first:g} {second:g}"
            )
        self._rank_hosts = []
        self._attempt_start_time = 0.0
        #: By host. The key None counts the failures that no rank reported.
        self._failure_counts = collections.Counter[str | None]()
        self._blacklist_expiry_times: dict[str, float] = {}

    def get_target_hosts(self) -> list[str]:
        hosts = self._get_usable_hosts()
        return assign_ranks(min(sum(hosts.values()), self._max_size), hosts)

    def is_host_available(self, host: str) -> bool:
        return self._discovery.hosts.get(host, 0) >= self._rank_hosts.count(host)

    def wait_for_hosts(self, is_stopped: Callable[[], bool]) -> list[str]:
        """Wait for --min-np slots. The first attempt waits for -np slots up to --start-timeout."""
        options, start_time, has_logged = self._options, time.monotonic(), False
        elastic_timeout = options.elastic_timeout
        assert elastic_timeout is not None
        full_size_timeout = 0 if self._rank_hosts else min(options.start_timeout, elastic_timeout)
        while not is_stopped():
            target_hosts, elapsed = self.get_target_hosts(), time.monotonic() - start_time
            required_slots = options.num_proc if elapsed < full_size_timeout else self._min_size
            if len(target_hosts) >= required_slots:
                self._rank_hosts, self._attempt_start_time = target_hosts, time.monotonic()
                rank_counts = collections.Counter(target_hosts).items()
                host_list = ", ".join(f"{host}:{count}" for host, count in rank_counts)
                log_message(f"starting on {host_list}")
                return target_hosts
            summary = f"{len(target_hosts)} of the {required_slots} required slots are available"
            usable_hosts = self._get_usable_hosts()
            if blacklisted := [name for name in self._discovery.hosts if name not in usable_hosts]:
                summary += f" (blacklisted: {', '.join(blacklisted)})"
            can_gain_hosts = self._discovery.is_dynamic and (usable_hosts or not blacklisted)
            if not (can_gain_hosts or self._cooldown_range or elapsed < full_size_timeout):
                log_message(f"ending the job: only {summary}")
                break
            if elapsed >= elastic_timeout:
                raise LaunchError(
                    f"after {elastic_timeout:g} s (--elastic-timeout), only {summary}. "
                    "Add hosts, or lower --min-np"
                )
            if not has_logged:
                has_logged = True
                log_message(f"waiting for hosts: {summary}")
            time.sleep(0.1)
        return []

    def record_failure(self, host: str | None) -> bool:
        if time.monotonic() - self._attempt_start_time > _FAILURE_RESET_SECONDS:
            self._failure_counts.clear()
        self._discovery.refresh_hosts()
        if not all(map(self.is_host_available, set(self._rank_hosts))):
            return True  # The removed host caused the failure, whichever rank reported it first.
        self._failure_counts[host] += 1
        failure_count = self._failure_counts[host]
        if (excess_count := failure_count - _MAX_FAILURES_PER_HOST) < 0:
            return True
        if host is None:
            log_message(f"not restarting: the job has failed {failure_count} times")
            return False
        min_cooldown, max_cooldown = self._cooldown_range or (math.inf, math.inf)
        cooldown_seconds = min(min_cooldown * 2 ** min(excess_count, 32), max_cooldown)
        self._blacklist_expiry_times[host] = time.monotonic() + cooldown_seconds
        duration = f" for {cooldown_seconds:g} s" if self._cooldown_range else ""
        log_message(f"{host} has failed {failure_count} times, so it is blacklisted{duration}")
        return True

    def _get_usable_hosts(self) -> HostSlots:
        """Return the discovered hosts that are not blacklisted.

        Hosts in use come first, so that rank 0 keeps its host and the files on its local disk.
        """
        discovered_hosts, now = self._discovery.hosts, time.monotonic()
        return {
            name: discovered_hosts[name]
            for name in [*dict.fromkeys(self._rank_hosts), *discovered_hosts]
            if name in discovered_hosts and self._blacklist_expiry_times.get(name, 0) <= now
        }
