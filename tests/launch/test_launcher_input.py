"""Tests of the parsers for flags, host lists and config files, on valid and invalid input."""

import re
from pathlib import Path

import pytest
import yaml
from hvd_accum_launch import cli, flags, hosts
from hvd_accum_launch.config_file import apply_config_file
from hvd_accum_launch.errors import LaunchError

CONFIG = """\
controller: mpi
params:
  fusion_threshold_mb: 32
  hierarchical_allreduce: true
autotune:
timeline:
  filename: /traces/job.json  # for Perfetto
stall_check:
  enabled: false
  warning_time_seconds: 120
logging:
  level: info
  with_timestamp: yes
"""
TEXT_FORMATS = {
    "plain": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "padded": lambda text: "# comment\n\n" + text.replace("\n", "  \n\n").rstrip(),
}


def write_settings_file(directory, text):
    path = directory / "settings"
    path.write_bytes(text.encode())
    return str(path)


def parse_with_config_file(path, *arguments):
    options = flags.parse_arguments(["--config-file", path, *arguments])
    apply_config_file(options, options.config_file)
    return options


@pytest.mark.parametrize("format_text", TEXT_FORMATS.values(), ids=TEXT_FORMATS)
def test_hostfile_parses_in_each_text_format(tmp_path, format_text):
    text = "a slots=4\nb.example.org:2 # slow\n10.0.0.3\n\ta\tslots = 1 max_slots=8\n"
    host_slots = hosts.read_hostfile(write_settings_file(tmp_path, format_text(text)))
    assert list(host_slots.items()) == [("a", 5), ("b.example.org", 2), ("10.0.0.3", 1)]


@pytest.mark.parametrize(
    "line", ["b slots=x", "b:-1", "b 4", "b:2 slots=2", "b;id", "$(id)", "-oProxy=x", "me@b"]
)
def test_invalid_hostfile_line_is_reported_by_number(tmp_path, line):
    with pytest.raises(LaunchError, match=f"line 3: .*{re.escape(line)}"):
        hosts.read_hostfile(write_settings_file(tmp_path, f"a\r\n# comment\r\n{line}\r\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"# none\n", "lists no host"), ("a\n".encode("utf-16"), "UTF-8"), (b"a\n" * 2**20, "1 MiB")],
    ids=["empty", "utf-16", "huge"],
)
def test_unusable_hostfile_is_rejected(tmp_path, content, message):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(LaunchError, match=message):
        hosts.read_hostfile(str(tmp_path / "hosts"))


def test_ranks_fill_hosts_in_order():
    assert hosts.assign_ranks(3, hosts.parse_host_list("b:2, a:4,c")) == ["b", "b", "a"]


@pytest.mark.parametrize("format_text", TEXT_FORMATS.values(), ids=TEXT_FORMATS)
def test_config_file_parses_in_each_text_format(tmp_path, format_text):
    options = parse_with_config_file(write_settings_file(tmp_path, format_text(CONFIG)))
    assert {name: value for name, value in vars(options).items() if value is not None} == {
        "config_file": str(tmp_path / "settings"),
        "command": [],
        "mpi": True,
        "fusion_threshold_mb": 32,
        "hierarchical_allreduce": True,
        "timeline_filename": "/traces/job.json",
        "stall_check": False,
        "stall_check_warning_time_seconds": 120,
        "log_level": "INFO",
        "log_with_timestamp": True,
    }


def test_command_line_overrides_config_file(tmp_path):
    path = write_settings_file(tmp_path, CONFIG.replace("mpi", "gloo"))
    options = parse_with_config_file(path, "--stall-check", "--log-hide-timestamp", "--mpi")
    assert (options.stall_check, options.log_with_timestamp, options.gloo) == (True, False, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("logging:\n  levle: INFO\n", "line 2: .*did you mean logging.level"),
        ("\nlogging:\n  level: LOUD\n", "line 3: logging.level: expected one of"),
        ("stall_check:\n  enabled: maybe\n", "line 2: .*true or false"),
        ("stall_check:\n  warning_time_seconds: -1\n", "line 2: .*non-negative"),
        ("logging:\n  level: INFO\n  level: DEBUG\n", "line 3: .*twice"),
        ("logging:\n  level: [INFO]\n", "line 2: .*single value"),
        ("logging:\n\tlevel: INFO\n", "line 2: .*no tabs"),
        ('timeline:\n  filename: "runs\\0.json"\n', "line 2: .*single quotes"),
        ('timeline:\n  filename: "runs\\new.json"\n', "line 2: .*single quotes"),
        ("- a\n", "line 1: expected `key: value`"),
    ],
)
def test_invalid_config_line_is_reported_by_number(tmp_path, text, message):
    with pytest.raises(LaunchError, match=message):
        parse_with_config_file(write_settings_file(tmp_path, text))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("true", "-np is missing"),
        ("-np 2", "the command is missing"),
        ("-np 0 true", "integer from 1 to 65536"),
        ("-np 2.5 true", "expected an integer"),
        ("-np 3 -H a:2 true", "needs 3 slots, but the hosts have 2"),
        ("-np 1 -H a --hostfile b true", "-H and --hostfile are mutually exclusive"),
        ("-np 1 -H a;b true", "cannot parse 'a;b'"),
        ("-np 1 --hostfile /missing true", "cannot read /missing"),
        ("-np 1 --hostfile ~no_such_user/hosts true", "~no_such_user is not a home directory"),
        ("-np 1 --output-filename ~no_such_user true", "~no_such_user is not a home directory"),
        ("-np 1 --config-file / true", "cannot read /: Is a directory"),
        ("-np 1 -i /missing true", "expected an existing file"),
        ("-np 1 --network-interfaces $(id) true", "interface names"),
        ("-np 1 --mpi-args=' true", "cannot split"),
        ("-np 1 --start-timeout 0 true", "positive number"),
        ("-np 1 --output-filename /dev/null/out true", "must be a writable directory"),
        ("-np 1 missing.py", "try `python missing.py`"),
        ("-np 1 --no-such-flag true", "unrecognized arguments: --no-such-flag"),
        ("-np 1 --gloo true", "Use --mpi"),
        ("-np 1 --jsrun true", "run jsrun directly"),
        ("-np 1 --min-np 1 --blacklist-cooldown-range 2 1 true", "minimum first, got 2 1"),
        ("-np 1 --min-np 2 true", "between --min-np and --max-np"),
        ("-np 1 --max-np 2 true", "needs --host-discovery-script or --min-np"),
        ("-np 1 --host-discovery-script false true", "exited with status 1"),
        ("-np 1 --host-discovery-script yes true", "limit of 1 MiB"),
        ("-np 1 --host-discovery-script ./nothing true", "cannot run ./nothing"),
        ("-np 1 --host-discovery-script date true", "line 1: cannot parse"),
        pytest.param("-np 1 echo " + "x" * 120_000, "pass long arguments in a file", id="long"),
    ],
)
def test_invalid_arguments_are_rejected_with_fix(capfd, arguments, message):
    assert cli.main(arguments.split()) == 2
    assert message in capfd.readouterr().err


def test_mpijob_recipe_rank_count_matches_slots():
    recipe = Path(__file__).parents[2] / "launch/recipes/mpijob.yaml"
    spec = yaml.safe_load(recipe.read_text())["spec"]
    replicas = spec["mpiReplicaSpecs"]
    options = flags.parse_arguments(
        replicas["Launcher"]["template"]["spec"]["containers"][0]["command"][1:]
    )
    assert options.num_proc == spec["slotsPerWorker"] * replicas["Worker"]["replicas"]
    assert options.slots_per_host == spec["slotsPerWorker"] and options.host_discovery_script
    assert options.command == ["python", "train.py"]
