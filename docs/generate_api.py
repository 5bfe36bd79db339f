"""Generator of docs/api.md from the docstrings. Run it as `python docs/generate_api.py`.

It parses the source instead of importing it, so the output does not depend on the version of
Python, TensorFlow or Keras.
"""

import ast
import copy
import functools
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
OUTPUT_PATH = REPOSITORY_ROOT / "docs" / "api.md"
LINE_WIDTH = 100

Definition = ast.FunctionDef | ast.ClassDef

#: The documented names of `hvd_accum`, by section title.
SECTIONS = {
    "Training": ["DistributedOptimizer", "shard", "compiled_step", "Compression", "pick_k"],
    "Steps on the whole batch": [
        "call_micro_batched",
        "allgather_batch",
        "losses.compute_contrastive_loss",
    ],
    "Jobs": ["init", "run", "barrier", "preempted"],
    "Saving and loading": [
        "save_checkpoint",
        "restore_checkpoint",
        "CheckpointError",
        "load_model",
    ],
    "Callbacks": [
        "callbacks.AccumulationCallback",
        "callbacks.BackupAndRestore",
        "callbacks.PickK",
        "callbacks.TensorBoardStats",
    ],
}
#: The members that `DistributedOptimizer` adds to an optimizer, by defining class.
OPTIMIZER_MEMBERS = {
    "Keras3Mixin": ["apply_gradients"],
    "DistributedOptimizerMixin": [
        "apply_tower_gradients",
        "accumulate",
        "flush",
        "build",
        "register_local_var",
        "stats",
        "aggregation_frequency",
        "num_accumulated",
        "just_updated",
    ],
}
INTRODUCTION = """\
# API reference

`python docs/generate_api.py` generates this page from the docstrings. `help()` also shows each
name's types and example. The [README](../README.md#usage) defines the terms."""


def get_package_directory(module: str) -> Path:
    return REPOSITORY_ROOT / module.replace("hvd_accum_launch", "launch").replace(".", "/")


@functools.cache
def parse_module(module: str) -> list[ast.stmt]:
    """Return the top-level statements of `module`, including those under a top-level `if`."""
    directory = get_package_directory(module)
    path = directory.with_suffix(".py")
    source = (path if path.exists() else directory / "__init__.py").read_text(encoding="utf-8")
    statements = []
    for statement in ast.parse(source).body:
        statements += statement.body if isinstance(statement, ast.If) else [statement]
    return statements


def iterate_imports(module: str) -> Iterator[tuple[str, ast.alias]]:
    """Yield the source module and the alias of each name that `module` takes from this project."""
    is_package = (get_package_directory(module) / "__init__.py").exists()
    package = module.split(".") if is_package else module.split(".")[:-1]
    for statement in parse_module(module):
        if isinstance(statement, ast.ImportFrom):
            parts = package[: len(package) - statement.level + 1] if statement.level else []
            source = ".".join(filter(None, [*parts, statement.module]))
            if source.startswith("hvd_accum"):
                yield from ((source, alias) for alias in statement.names)


def list_exported_names(module: str) -> set[str]:
    """Return the public names that `module` imports from this project."""
    names = set()
    for source, alias in iterate_imports(module):
        names |= list_exported_names(source) if alias.name == "*" else {alias.asname or alias.name}
    return {name for name in names if not name.startswith("_")}


def find_member(statements: Iterable[ast.stmt], name: str) -> Definition | None:
    """Return the first definition of `name` that has a docstring, which skips overloads."""
    matches = (node for node in statements if isinstance(node, Definition) and node.name == name)
    return next(filter(ast.get_docstring, matches), None)


def find_definition(module: str, name: str) -> Definition:
    """Return the definition of `name` in `module`, following re-exports."""
    if definition := find_member(parse_module(module), name):
        return definition
    for source, alias in iterate_imports(module):
        if name == (alias.asname or alias.name):
            return find_definition(source, alias.name)
        if alias.name == "*" and name in list_exported_names(source):
            return find_definition(source, name)
    raise LookupError(f"{module} has no {name} with a docstring. Add one, or update {__file__}.")


def has_decorator(function: ast.FunctionDef, name: str) -> bool:
    return name in map(ast.unparse, function.decorator_list)


def format_parameters(function: ast.FunctionDef) -> str:
    """Return the parenthesized parameters and defaults of `function`, without types or `self`."""
    arguments = copy.deepcopy(function.args)
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments)})"


def format_signature(name: str, definition: Definition) -> str:
    """Return `name` with its parameters. A property, or a class with no `__init__`, has none."""
    members = definition.body if isinstance(definition, ast.ClassDef) else []
    function = next((m for m in members if getattr(m, "name", "") == "__init__"), definition)
    if not isinstance(function, ast.FunctionDef) or has_decorator(function, "property"):
        return name
    return name + format_parameters(function)


def wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(
        " ".join(text.split()),
        LINE_WIDTH,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_docstring(docstring: str) -> str:
    """Return the first paragraph of `docstring`, its `Args:` or `Attributes:`, and `Returns:`."""
    paragraphs = [wrap_text(docstring.split("\n\n")[0])]
    for section in re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", docstring, re.M):
        entries = re.split(r"\n(?=\S)", textwrap.dedent(section).strip())
        fields = (entry.split(":", 1) for entry in entries)
        paragraphs.append("\n".join(wrap_text(f"- `{key}`:{text}", "  ") for key, text in fields))
    for section in re.findall(r"^Returns:\n((?: .*\n?)+)", docstring, re.M):
        paragraphs.append(wrap_text(f"Returns: {section}"))
    return "\n\n".join(paragraphs)


def format_entry(name: str, definition: Definition) -> str:
    """Return the signature and the documentation of `definition` and of its static methods."""
    signature = wrap_text(f"`{format_signature(name, definition)}`")
    paragraphs = [signature, format_docstring(ast.get_docstring(definition) or "")]
    for member in definition.body:
        if isinstance(member, ast.FunctionDef) and has_decorator(member, "staticmethod"):
            paragraphs.append(format_entry(f"{name}.{member.name}", member))
    return "\n\n".join(paragraphs)


def format_optimizer_members() -> Iterator[str]:
    for class_name, names in OPTIMIZER_MEMBERS.items():
        classes = parse_module("hvd_accum.optimizers.mixins")
        mixin = next(node for node in classes if getattr(node, "name", "") == class_name)
        for name in names:
            if not (member := find_member(mixin.body, name)):
                raise LookupError(f"{class_name}.{name} has no docstring. Add one.")
            yield f"#### {name}\n\n{format_entry(f'optimizer.{name}', member)}"


def format_horovod_names() -> Iterator[str]:
    """Yield a paragraph per namespace, with the exported names that have no entry."""
    documented = {name for names in SECTIONS.values() for name in names}
    for prefix, module in [
        ("", "hvd_accum.api"),
        ("callbacks.", "hvd_accum.callbacks"),
        ("elastic.", "hvd_accum.horovod_api.elastic"),
    ]:
        names = list_exported_names(module) - {"callbacks", "elastic", "losses"}
        listed = [f"`{name}`" for name in sorted(names) if prefix + name not in documented]
        yield wrap_text(f"In `hvd.{prefix}*`: {', '.join(listed)}.")


def generate_reference() -> str:
    """Return the text of docs/api.md."""
    paragraphs = [INTRODUCTION]
    for title, names in SECTIONS.items():
        paragraphs.append(f"## {title}")
        for name in names:
            module, _, short_name = f"hvd_accum.{name}".rpartition(".")
            definition = find_definition(module, short_name)
            paragraphs += [f"### {short_name}", format_entry(f"hvd.{name}", definition)]
            if name == "DistributedOptimizer":
                paragraphs += format_optimizer_members()
    paragraphs += [
        "## Horovod's names",
        "These names follow Horovod 0.28.1, apart from the\n"
        "[deliberate differences](from-horovod.md#deliberate-differences).",
        *format_horovod_names(),
    ]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8")
