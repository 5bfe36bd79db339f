"""Tests of the manual's samples, links, quoted messages and API reference, and of the examples."""

import ast
import json
import os
import re
import runpy
import shlex
import socket
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import ALL_PACKAGES, launch_job, run_command

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
SOURCE_PATHS = sorted([*(ROOT / "hvd_accum").rglob("*.py"), *(ROOT / "launch").glob("*.py")])
GENERATOR_PATH = ROOT / "docs" / "generate_api.py"

IMPORTS = """
import numpy as np
import tensorflow as tf
from tensorflow import keras
import hvd_accum as hvd
"""
ARRAYS = """
x = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
y = x.sum(1, keepdims=True)
"""
#: Defines the names that samples and docstring examples assume.
PRELUDE = f"""{IMPORTS}{ARRAYS}
hvd.init()
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
"""


def read_code_blocks(page_name, language):
    text = PAGES[page_name].read_text(encoding="utf-8")
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.M | re.S)


def select_diff_side(diff, marker):
    """Return the old text of `diff` if `marker` is "-", or its new text if it is "+"."""
    return "".join(line[1:] for line in diff.splitlines(True) if line[0] in (marker, " "))


def read_samples(page_name):
    """Return the Python blocks of a page, and then the new side of each of its diffs."""
    diffs = read_code_blocks(page_name, "diff")
    return read_code_blocks(page_name, "python") + [select_diff_side(diff, "+") for diff in diffs]


def execute_source(source, namespace, path):
    """Execute `source` from the file `path`, because AutoGraph reads the source of functions."""
    path.write_text(source, encoding="utf-8")
    exec(compile(source, path, "exec"), namespace)


@pytest.fixture
def namespace(tmp_path, shared_path, monkeypatch):
    """The globals that `PRELUDE` defines, in a working directory that all ranks share."""
    monkeypatch.chdir(shared_path)
    variables = {"__name__": "sample"}
    execute_source(PRELUDE, variables, tmp_path / "prelude.py")
    return variables


# Each `assert_*` function below receives the globals of a sample that has just run.


def assert_model_trained(sample, update_count, optimizer=None):
    from oracle import assert_same_on_all_ranks

    assert (optimizer or sample.model.optimizer).stats()["updates"] == update_count
    assert_same_on_all_ranks(sample.model.weights)


def assert_optimizer_trains(sample, update_count):
    sample.model.compile(sample.optimizer, "mse")
    callbacks = [sample.hvd.callbacks.AccumulationCallback()]
    rows = slice(sample.hvd.rank(), None, 2)
    sample.model.fit(sample.x[rows], sample.y[rows], batch_size=8, callbacks=callbacks, verbose=0)
    assert_model_trained(sample, update_count)


def assert_training_logged(sample):
    assert sample.model.optimizer.stats()["examples_per_second"] > 0
    assert sample.hvd.rank() or any(Path("logs/rank0").iterdir())


def assert_session_trained(sample):
    stats = sample.optimizer.stats()
    assert (stats["updates"], stats["micro_steps"]) == (2, 8)


def assert_tracker_merged(sample):
    assert_model_trained(sample, 3)
    first_loss, second_loss = sample.hvd.allgather_object(sample.history.history["mse"])
    assert first_loss == second_loss


def assert_validation_complete(sample):
    assert_model_trained(sample, 4)
    errors = sample.model(sample.x[:16]).numpy() - sample.y[:16]
    assert sample.loss == pytest.approx(np.mean(errors**2), rel=1e-5)


def assert_log_written_once(sample):
    assert_model_trained(sample, 4)
    assert len(Path("log.csv").read_text().splitlines()) == 1 + 2  # the header and two epochs


def assert_advice_available(sample):
    assert sample.picker.advice.recommended >= 1
    assert sample.picker.advice.predict(8).effective_batch == 8 * 2 * 2


def assert_iterations_converted(sample):
    assert int(sample.model.optimizer.iterations) == 3
    assert sample.model.optimizer.aggregation_frequency == 4


def save_horovod_model(namespace, directory):
    """Save a model whose optimizer has counted 12 micro-steps, as Horovod's would."""
    model = namespace["model"]
    model.compile(namespace["keras"].optimizers.SGD(), "mse")
    model.optimizer.build(model.trainable_weights)
    model.optimizer.iterations.assign(12)
    namespace["model_path"] = str(directory / "horovod.keras")
    model.save(namespace["model_path"])


#: For each page, one assertion per sample that runs in the shared job.
SAMPLE_ASSERTIONS = {
    "README.md": [lambda sample: assert_model_trained(sample, 12)],
    "custom-training.md": [
        assert_tracker_merged,
        lambda sample: assert_model_trained(sample, 6, sample.optimizer),
    ],
    "elastic.md": [lambda sample: assert_model_trained(sample, 4)],
    "fit.md": [assert_log_written_once],
    "from-horovod.md": [assert_iterations_converted],
    "from-tf-distribute.md": [lambda sample: assert_model_trained(sample, 2)],
    "input-data.md": [
        assert_validation_complete,
        lambda sample: assert_model_trained(sample, 4),
        lambda sample: assert_model_trained(sample, 12),
    ],
    "low-bandwidth.md": [lambda sample: assert_optimizer_trains(sample, 2)],
    "monitoring.md": [assert_training_logged, assert_advice_available],
    "sessions.md": [assert_session_trained] * 4,
    "sharded-optimizer.md": [lambda sample: assert_optimizer_trains(sample, 1)],
    "sources.md": [lambda sample: assert_model_trained(sample, 4)],
    "whole-batch.md": [
        lambda sample: assert_model_trained(sample, 2),
        lambda sample: assert_model_trained(sample, 2, sample.optimizer),
    ],
}
#: For each page, the number of final samples that need their own processes and have their own test.
STANDALONE_SAMPLE_COUNTS = {"sessions.md": 1, "tutorial.md": 4}


@pytest.mark.parametrize("page_name", PAGES)
def test_every_sample_has_assertion(page_name):
    tested_count = len(SAMPLE_ASSERTIONS.get(page_name, []))
    assert len(read_samples(page_name)) == tested_count + STANDALONE_SAMPLE_COUNTS.get(page_name, 0)
    assert not read_code_blocks(page_name, "py")


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("page_name", SAMPLE_ASSERTIONS)
def test_samples_produce_expected_results(page_name, namespace, tmp_path):
    if page_name == "from-horovod.md":
        save_horovod_model(namespace, tmp_path)
    for index, assert_result in enumerate(SAMPLE_ASSERTIONS[page_name]):
        execute_source(read_samples(page_name)[index], namespace, tmp_path / f"sample{index}.py")
        assert_result(SimpleNamespace(**namespace))


@pytest.mark.slow
def test_parameter_server_sample_trains(tmp_path):
    """Run the ps task and one worker in a single process, which saves a TensorFlow import."""
    with socket.socket() as ps_socket, socket.socket() as worker_socket:
        cluster = {}
        for job_name, reservation in [("ps", ps_socket), ("worker", worker_socket)]:
            reservation.bind(("127.0.0.1", 0))
            cluster[job_name] = [f"127.0.0.1:{reservation.getsockname()[1]}"]
    first_sample, *_, server_sample = read_samples("sessions.md")
    definitions = first_sample.partition("with tf.Graph()")[0]
    start_ps = f"ps_server = tf.distribute.Server({cluster}, 'ps', 0)\n"
    print_result = "print('result:', optimizer.stats()['updates'], optimizer.stats()['engine'])"
    path = tmp_path / "worker.py"
    path.write_text(IMPORTS + ARRAYS + definitions + start_ps + server_sample + print_result)
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})
    job = run_command([sys.executable, path], {"TF_CONFIG": config})
    assert job.status == 0, job.output
    assert "result: 2 parameter server" in job.output


@pytest.mark.slow
def test_tutorial_reproduces_loss_across_launch_and_preemption(tmp_path):
    def run_shell_block(commands, expected_status=0):
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        job = run_command(
            ["bash", "-c", commands], {**ALL_PACKAGES, "PATH": search_path}, cwd=tmp_path
        )
        assert job.status == expected_status, job.output
        return job.output

    def parse_final_loss(output):
        return float(re.search(r"final loss: ([\d.]+)", output)[1])

    plain_script, script, real_run_lines = read_code_blocks("tutorial.md", "python")
    (diff,) = read_code_blocks("tutorial.md", "diff")
    plain_run, launch, preemption, resume, _ = read_code_blocks("tutorial.md", "sh")

    (tmp_path / "plain.py").write_text(plain_script)
    expected_loss = pytest.approx(parse_final_loss(run_shell_block(plain_run)), abs=1.5e-4)

    (tmp_path / "train.py").write_text(script)
    output = run_shell_block(launch)
    assert "Training with N=2 and K=2: 128 examples per update" in output
    assert parse_final_loss(output) == expected_loss

    script = script.replace(select_diff_side(diff, "-"), select_diff_side(diff, "+"))
    (tmp_path / "train.py").write_text(script)
    assert "final loss" not in run_shell_block(preemption, expected_status=143)

    output = run_shell_block(resume)
    assert re.search(r"Resuming from backup at epoch .*saved on 2 ranks, now 3", output), output
    assert parse_final_loss(output) == expected_loss
    assert not (tmp_path / "backup" / "hvd_accum.json").exists()

    data_line, callback_line = real_run_lines.splitlines(True)
    script = re.sub(r"(?m)^data = .*\n", data_line, script)
    script = script.replace("history = ", f"{callback_line}history = ")
    (tmp_path / "train.py").write_text(f"{script}assert optimizer.stats()['updates'] == 200\n")
    assert "trains on micro-batches of 64 examples" in run_shell_block(launch)
    assert any((tmp_path / "logs" / "rank0").iterdir())


def collect_docstring_examples(directory):
    """Return a pytest parameter for each `Example:` block in the source under `directory`."""
    parameters = []
    for path in sorted(directory.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        if "Example:" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                section = (ast.get_docstring(node) or "").partition("Example:\n")[2]
                name = ".".join([*path.relative_to(ROOT).with_suffix("").parts, node.name])
                for block in re.findall(r"```python\n(.*?) *```", section, re.S):
                    # "keras" in a test id would select the test for the other environments.
                    test_id = name.removeprefix("hvd_accum.").replace("keras", "Keras")
                    parameters.append(pytest.param(textwrap.dedent(block), id=test_id))
    return parameters


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("source", collect_docstring_examples(ROOT / "hvd_accum"))
def test_docstring_example_runs(source, namespace, tmp_path):
    execute_source(source, namespace, tmp_path / "example.py")


@pytest.mark.slow
@pytest.mark.parametrize("source", collect_docstring_examples(ROOT / "launch"))
def test_launcher_docstring_example_runs(source, tmp_path):
    """These examples start a job, which a rank of the shared job cannot do."""
    import hvd_accum as hvd

    execute_source(source, {"__name__": "sample", "hvd": hvd}, tmp_path / "example.py")


def test_docstring_examples_use_python_fences():
    """Any other format would be skipped by `test_docstring_example_runs`."""
    pattern = re.compile(r"^ *Example:\n(?! *```python\n)", re.M)
    assert [path for path in SOURCE_PATHS if pattern.search(path.read_text(encoding="utf-8"))] == []


@pytest.mark.parametrize("page_name", PAGES)
def test_launcher_commands_parse(page_name, tmp_path, monkeypatch):
    from hvd_accum_launch import flags

    monkeypatch.chdir(tmp_path)
    Path("hosts.sh").touch(0o755)
    commands = "".join(read_code_blocks(page_name, "sh"))
    for arguments in re.findall(r"(?:horovodrun|hvd-accum-run) ([^&\n]*)", commands):
        options = flags.parse_arguments(shlex.split(arguments, comments=True))
        assert options.check_build or (options.num_proc and options.command[0] == "python")


@pytest.mark.parametrize("page_name", PAGES)
def test_cited_repository_paths_exist(page_name):
    text = PAGES[page_name].read_text(encoding="utf-8")
    paths = re.findall(r"\b(?:examples|launch|benchmarks|tests)/[\w./]*\w", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_hostfile_and_config_samples_parse(tmp_path):
    from hvd_accum_launch import flags
    from hvd_accum_launch.config_file import apply_config_file
    from hvd_accum_launch.hosts import read_hostfile

    hostfile, config_file = tmp_path / "hostfile", tmp_path / "config.yaml"
    hostfile.write_text(*read_code_blocks("clusters.md", "text"))
    assert read_hostfile(str(hostfile)) == {"host1": 4, "host2": 4, "10.0.0.3": 1}
    config_file.write_text(*read_code_blocks("clusters.md", "yaml"))
    options = flags.parse_arguments(["--config-file", str(config_file)])
    apply_config_file(options, options.config_file)
    assert options.stall_check_shutdown_time_seconds == 600


@pytest.mark.parametrize("page_name", PAGES)
def test_links_resolve(page_name):
    page = PAGES[page_name]
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for target, anchor in links:
        target_path = page.parent / target if target else page
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def collect_source_strings():
    """Return the source's string literals, except docstrings, with "{}" for f-string fields."""
    strings = []
    for path in SOURCE_PATHS:
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                strings.append(
                    "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
                )
            elif isinstance(node, ast.Constant) and node not in docstrings:
                strings.append(str(node.value))
    return strings


def test_troubleshooting_quotes_occur_in_source():
    """The quotes are the code spans in the table's first column, where " ... " matches any text."""
    text = PAGES["troubleshooting.md"].read_text(encoding="utf-8")
    quotes = re.findall(r"`(.*?)`", " ".join(re.findall(r"^\| (.*?) \|", text, re.M)))
    assert quotes
    source_text = "\n".join(collect_source_strings())
    patterns = [".*".join(map(re.escape, quote.split(" ... "))) for quote in quotes]
    assert [pattern for pattern in patterns if not re.search(pattern, source_text)] == []


def test_api_reference_is_current():
    expected = runpy.run_path(str(GENERATOR_PATH))["generate_reference"]()
    actual = PAGES["api.md"].read_text(encoding="utf-8")
    assert actual == expected, "docs/api.md is outdated. Run: python docs/generate_api.py"


def test_api_generator_formats_signature_summary_and_arguments():
    source = '''
        def scale(self, tensor: Tensor, *, factor: float = 0.5, **options: object) -> Tensor:
            """Multiply `tensor`
            by `factor`.

            This paragraph is omitted.

            Args:
                tensor: The input.
                factor: A description
                    with: two lines.
                **options: Ignored.

            Returns:
                The product.
            """
    '''
    format_entry = runpy.run_path(str(GENERATOR_PATH))["format_entry"]
    assert format_entry("hvd.scale", ast.parse(textwrap.dedent(source)).body[0]).splitlines() == [
        "`hvd.scale(tensor, *, factor=0.5, **options)`",
        "",
        "Multiply `tensor` by `factor`.",
        "",
        "- `tensor`: The input.",
        "- `factor`: A description with: two lines.",
        "- `**options`: Ignored.",
        "",
        "Returns: The product.",
    ]


@pytest.mark.ranks(2)
def test_api_reference_names_every_export():
    """The generator finds the exports by parsing, so compare them with the imported ones."""
    import hvd_accum as hvd

    text = PAGES["api.md"].read_text(encoding="utf-8")
    names = [*dir(hvd), *hvd.callbacks.__all__, *hvd.elastic.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}[`.(]", text)] == []


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--xla"]], ids=["default", "xla"])
def test_digits_example_reaches_accuracy(flags):
    job = launch_job(2, [sys.executable, ROOT / "examples" / "train.py", *flags], ALL_PACKAGES, 300)
    assert job.status == 0, job.output
    assert "weights identical on all 2 ranks: True" in job.output
    assert float(re.search(r"test accuracy: ([\d.]+)%", job.output)[1]) >= 95


@pytest.mark.slow
def test_language_model_example_reaches_perplexity():
    command = [sys.executable, ROOT / "examples" / "language_model.py", "--epochs", "3"]
    job = launch_job(2, command, timeout=300)
    assert job.status == 0, job.output
    assert float(re.search(r"test perplexity: ([\d.]+)", job.output)[1]) < 200  # 1000 untrained
