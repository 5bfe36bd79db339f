"""The restart loop, which starts a new attempt after a failure or a change of hosts."""

import signal
import time
from collections.abc import Callable

from .attempt import Attempt
from .attempt_config import AttemptConfig
from .console import Console, log_message
from .flags import Options
from .host_pool import HostPool
from .piped_input import MAX_BUFFERED_BYTES, PipedInput
from .signals import SignalRecorder
from .supervisor import to_shell_status

_RESTART_DELAY_SECONDS = 1.0

#: Builds an attempt's settings from the host of each rank and the number of restarts so far.
AttemptConfigFactory = Callable[[list[str], int], AttemptConfig]


def run_job(options: Options, pool: HostPool, build_config: AttemptConfigFactory) -> int:
    """Run attempts until the job succeeds or cannot be restarted, and return its exit status."""
    console = Console(options.output_filename, bool(options.prefix_output_with_timestamp))
    signals = SignalRecorder()
    with signals.install_handlers():
        status = _run_with_restarts(options, pool, build_config, console, signals)
        if signals.stop_signals:
            log_message(f"stopped by {signal.Signals(signals.stop_signals[0]).name}")
            return to_shell_status(-signals.stop_signals[0])
        return status


def _run_with_restarts(
    options: Options,
    pool: HostPool,
    build_config: AttemptConfigFactory,
    console: Console,
    signals: SignalRecorder,
) -> int:
    restart_count, failure_count, status = 0, 0, 1
    piped_input = PipedInput()
    max_failures = options.max_restarts if pool.is_elastic else options.max_restarts or 0
    while rank_hosts := pool.wait_for_hosts(lambda: bool(signals.stop_signals)):
        console.add_ranks(len(rank_hosts))
        config = build_config(rank_hosts, restart_count)
        result = Attempt(config, console, piped_input, signals).run_until_exit()
        status = result.status
        if result.has_saved:
            log_message("the ranks have saved their state")
        if status == 0 or signals.stop_signals:
            break
        was_preempted = result.has_saved or result.was_evicted
        if not (was_preempted and pool.is_elastic):
            if failure_count == max_failures or not pool.record_failure(result.failed_host):
                break
            failure_count += 1
            time.sleep(_RESTART_DELAY_SECONDS)
        if restart_count == options.reset_limit:
            log_message(f"not restarting: the job has reached its --reset-limit of {restart_count}")
            break
        if not piped_input.can_replay:
            log_message(
                f"not restarting: stdin exceeded the replay limit of {MAX_BUFFERED_BYTES >> 20} "
                "MiB; pass the input as a file"
            )
            break
        restart_count += 1
        if not signals.stop_signals:
            reason = "was interrupted" if was_preempted else f"failed with status {status}"
            limit = options.reset_limit if pool.is_elastic else max_failures
            limit_text = f" of {limit}" if limit else ""
            log_message(f"the job {reason}; restart {restart_count}{limit_text}")
    return status
