"""The hosts of the Slurm allocation that the launcher runs in."""

import itertools
import os
import re

from .errors import LaunchError
from .hosts import HostSlots, parse_host_lines

_NODE_LIST_VARIABLE = "SLURM_JOB_NODELIST"


def list_nodes() -> list[str]:
    """Expand a node list such as `gpu[01-03,07],login1`. Return [] outside an allocation."""
    node_list = os.environ.get(_NODE_LIST_VARIABLE, "") if "SLURM_JOB_ID" in os.environ else ""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^]]*\])+", node_list):
        # The segments alternate between literal text and the contents of brackets.
        segments = re.split(r"\[(.*?)\]", pattern)
        choices = [
            _expand_ranges(segment) if index % 2 else [segment]
            for index, segment in enumerate(segments)
        ]
        names += map("".join, itertools.product(*choices))
    return list(parse_host_lines(names, _NODE_LIST_VARIABLE))


def _expand_ranges(ranges: str) -> list[str]:
    """Expand `ranges`, such as `01-03,07`, to numbers that keep their leading zeros."""
    matches = [re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", text) for text in ranges.split(",")]
    if not all(matches):
        raise LaunchError(f"{_NODE_LIST_VARIABLE}: cannot parse [{ranges}]; list the hosts with -H")
    return [
        str(number).zfill(len(match[1]))
        for match in filter(None, matches)
        for number in range(int(match[1]), int(match[2] or match[1]) + 1)
    ]


def get_host_slots(size: int) -> HostSlots:
    """Return one slot per task if there are `size` tasks, or else `size` slots spread evenly."""
    names = list_nodes()
    tasks_per_node = os.getenv("SLURM_TASKS_PER_NODE", "")
    slot_counts = [
        int(task_count)
        for task_count, node_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node)
        for _ in range(int(node_count or 1))
    ]
    if len(slot_counts) != len(names) or sum(slot_counts) != size:
        slot_counts = [len(range(index, size, len(names))) for index in range(len(names))]
    return {name: count for name, count in zip(names, slot_counts) if count}
