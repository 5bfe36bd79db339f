"""The reader of --config-file, a YAML file in Horovod's format."""

import difflib
from argparse import ArgumentTypeError
from collections.abc import Iterator

import yaml

from .errors import LaunchError, read_settings_file
from .flags import ALL_FLAGS, Options

_CONFIG_KEY_TO_FLAG = {flag.config_key: flag for flag in ALL_FLAGS if flag.config_key}
_SECTIONS = {key.partition(".")[0] for key in _CONFIG_KEY_TO_FLAG}
_CONFIG_KEYS = [*_CONFIG_KEY_TO_FLAG, "controller", "logging.hide_timestamp"]
_NULL_TAG = "tag:yaml.org,2002:null"


def apply_config_file(options: Options, path: str) -> None:
    """Set each option that the command line did not specify to its value in the file `path`."""
    settings = _read_settings(path)
    if options.mpi:
        settings.pop("gloo", None)
    for option, value in settings.items():
        if getattr(options, option) is None:
            setattr(options, option, value)


def _read_settings(path: str) -> dict[str, object]:
    """Return the values in the config file at `path`, by option name."""
    text = read_settings_file(path, "--config-file")
    settings: dict[str, object] = {}
    try:
        # Nodes keep their line numbers, and composing them constructs no objects.
        for key, key_node, node in _iterate_settings(yaml.compose(text, yaml.SafeLoader)):
            try:
                option, value = _parse_setting(key, node)
            except ArgumentTypeError as error:
                raise _make_node_error(key_node, f"{key}: {error}") from None
            if option in settings:
                raise _make_node_error(key_node, f"{key} is set twice; remove one")
            settings[option] = value
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_syntax_error = type(error) is not yaml.MarkedYAMLError
        hint = (
            "; write `key: value` lines, indented with spaces and no tabs"
            if is_syntax_error
            else ""
        )
        raise LaunchError(f"{path}, line {line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise LaunchError(f"{path} is not a YAML file in UTF-8: {error}") from None
    return settings


def _iterate_settings(
    mapping: yaml.Node | None, section: str = ""
) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Yield the dotted key, the key node and the value node of each setting in `mapping`."""
    if mapping is None or mapping.tag == _NULL_TAG:
        return
    if not isinstance(mapping, yaml.MappingNode):
        raise _make_node_error(mapping, f"expected `key: value` lines in {section or 'the file'}")
    for key_node, node in mapping.value:
        name = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
        key = f"{section}.{name}" if section else name
        if key in _SECTIONS:
            yield from _iterate_settings(node, key)
        elif key not in _CONFIG_KEYS:
            similar_keys = difflib.get_close_matches(key, [*_CONFIG_KEYS, *_SECTIONS], n=1)
            hint = (
                f"did you mean {similar_keys[0]}?"
                if similar_keys
                else "pass it on the command line"
            )
            raise _make_node_error(key_node, f"unknown setting {key}; {hint}")
        elif node.tag != _NULL_TAG:
            yield key, key_node, node


def _parse_setting(key: str, node: yaml.Node) -> tuple[str, object]:
    """Return the option name and the parsed value of the setting `key`."""
    if not isinstance(node, yaml.ScalarNode):
        kind = "list" if isinstance(node, yaml.SequenceNode) else "mapping"
        raise ArgumentTypeError(f"expected a single value, got a {kind}")
    if key == "controller":
        if node.value.lower() not in ("mpi", "gloo"):
            raise ArgumentTypeError(f"expected mpi or gloo, got {node.value!r}")
        return node.value.lower(), True
    if key == "logging.hide_timestamp":
        return "log_with_timestamp", not _parse_boolean(node.value)
    flag = _CONFIG_KEY_TO_FLAG[key]
    return flag.option_name, (flag.parse_value or _parse_boolean)(node.value)


def _parse_boolean(text: str) -> bool:
    literals = {**yaml.SafeLoader.bool_values, "1": True, "0": False}
    if text.lower() not in literals:
        raise ArgumentTypeError(f"expected true or false, got {text!r}")
    return literals[text.lower()]


def _make_node_error(node: yaml.Node, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark)
