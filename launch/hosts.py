"""Parsers for -H and hostfiles, and the assignment of ranks to hosts."""

import re
from collections.abc import Iterable

from .errors import LaunchError, read_settings_file

MAX_RANKS = 65536

#: The number of slots by host name, in the order of the input.
HostSlots = dict[str, int]

# mpirun puts the names in an ssh command, so they must not contain shell metacharacters.
_ENTRY_PATTERN = re.compile(
    r"""(?P<name>\w[\w.-]{0,252})
        (?: \s*:\s*(?P<colon_slots>\d{1,9}) | \s+slots\s*=\s*(?P<slots>\d{1,9}) )?
        (?: \s+max[-_]slots\s*=\s*(?P<max_slots>\d{1,9}) )?""",
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)


def parse_host_list(text: str, default_slots: int = 1) -> HostSlots:
    """Parse the value of -H. A host without a slot count gets `default_slots`."""
    hosts = _parse_entries([("-H", entry) for entry in text.split(",")], default_slots)
    return _require_hosts(hosts, "-H")


def read_hostfile(path: str, default_slots: int = 1) -> HostSlots:
    lines = read_settings_file(path, "--hostfile").split("\n")
    return _require_hosts(parse_host_lines(lines, path, default_slots), path)


def parse_host_lines(lines: Iterable[str], source: str, default_slots: int = 1) -> HostSlots:
    """Parse one host per line, without comments. Errors name `source` and the line number."""
    entries = [
        (f"{source}, line {number}", line.partition("#")[0]) for number, line in enumerate(lines, 1)
    ]
    return _parse_entries(entries, default_slots)


def assign_ranks(size: int, hosts: HostSlots) -> list[str]:
    """Return the host of each of `size` ranks. Each host is filled before the next is used."""
    total_slots = sum(hosts.values())
    if size > total_slots:
        raise LaunchError(
            f"-np {size} needs {size} slots, but the hosts have {total_slots}. "
            "Lower -np, or give the hosts more slots, as in host1:4"
        )
    rank_hosts: list[str] = []
    for name, slots in hosts.items():
        rank_hosts += [name] * min(slots, size - len(rank_hosts))
    return rank_hosts


def _parse_entries(entries: list[tuple[str, str]], default_slots: int) -> HostSlots:
    """Sum the slots by host over the (location, text) pairs in `entries`, and drop empty hosts."""
    hosts: HostSlots = {}
    for location, entry in entries:
        if text := " ".join(entry.split()):
            name, slots = _parse_entry(location, text, default_slots)
            hosts[name] = hosts.get(name, 0) + slots
    return {name: slots for name, slots in hosts.items() if slots}


def _require_hosts(hosts: HostSlots, source: str) -> HostSlots:
    if not hosts:
        raise LaunchError(f"{source} lists no host with slots; write each host as `host1:4`")
    return hosts


def _parse_entry(location: str, text: str, default_slots: int) -> tuple[str, int]:
    match = _ENTRY_PATTERN.fullmatch(text)
    if not match:
        hint = "; set the user name in ~/.ssh/config" if "@" in text else ""
        raise LaunchError(
            f"{location}: cannot parse {text[:80]!r}. Write `host slots=4`, `host:4` or `host`, "
            f"where host is a name or an IPv4 address{hint}"
        )
    slots = int(match["colon_slots"] or match["slots"] or match["max_slots"] or default_slots)
    return match["name"], slots
