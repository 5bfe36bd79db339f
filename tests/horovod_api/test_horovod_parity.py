"""Tests of the Horovod scripts in parity/, against a NumPy reference and against real Horovod."""

import importlib
import importlib.util
import inspect
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import launch_job
from oracle import HAS_KERAS_3, assert_close, assert_matches_reference
from parity import problem, run

import hvd_accum as hvd

TRAINING_SCRIPTS = ["fit", "tape", "session"]
needs_horovod = pytest.mark.skipif(
    importlib.util.find_spec("horovod") is None,
    reason="Horovod is not installed; it builds only against TensorFlow 2.15 and older",
)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TRAINING_SCRIPTS)
def test_horovod_scripts_match_reference_with_replaced_import(name, shared_path):
    results = run.run_script(name, "hvd_accum", shared_path)
    if name == "tape":
        assert_matches_reference(
            [results["every step"]], [problem.train_reference(hvd.size(), k=1)]
        )
    if name == "session":
        assert results["global_step"] == results["runs"] == problem.STEP_COUNT
    if not (name == "tape" and HAS_KERAS_3):
        expected = problem.train_reference(hvd.size(), rate_in_velocity=name != "session")
        assert_matches_reference([results["weights"]], [expected])


@pytest.fixture(scope="module")
def script_results(tmp_path_factory):
    """Return the scripts' results, indexed by package, rank and script name."""
    output_directory, results = tmp_path_factory.mktemp("parity"), {}
    for package, checkpoint_script in (("horovod", "first_half"), ("hvd_accum", "second_half")):
        scripts = [*TRAINING_SCRIPTS, "equal_results", "different_results", checkpoint_script]
        job = launch_job(
            2, [sys.executable, run.__file__, package, output_directory, *scripts], timeout=400
        )
        assert job.status == 0, job.output[-4000:]
        paths = [Path(output_directory, f"{package}{rank}.pickle") for rank in range(2)]
        results[package] = [pickle.loads(path.read_bytes()) for path in paths]
    return results


@needs_horovod
@pytest.mark.parametrize("name", [*TRAINING_SCRIPTS, "equal_results"])
def test_script_results_match_horovod(script_results, name):
    for horovod_results, actual_results in zip(
        script_results["horovod"], script_results["hvd_accum"]
    ):
        assert actual_results[name].keys() == horovod_results[name].keys()
        for key, expected in horovod_results[name].items():
            assert np.shape(actual_results[name][key]) == np.shape(expected), key
            np.testing.assert_allclose(actual_results[name][key], expected, 2e-5, 2e-5, err_msg=key)


@needs_horovod
@pytest.mark.parametrize(
    ("case", "horovod_value", "hvd_accum_value"),
    [
        ("op=Sum", 2, 4),
        ("Adam's first update", 0.1 / (1 - 0.9**4) * ((1 - 0.999**4) / 0.001) ** 0.5, 1),
        ("iterations", 4, 1),
        ("apply_gradients alone", [3, 6], [0, 4]),
        ("momentum correction at K=2", False, True),
        ("momentum correction, new SGD", "AttributeError", True),
        ("mean of unequal batches", 2, 3),
        ("gradient of Min", 1, 0),
    ],
)
def test_results_differ_from_horovod_as_documented(
    script_results, case, horovod_value, hvd_accum_value
):
    for package, expected in (("horovod", horovod_value), ("hvd_accum", hvd_accum_value)):
        matcher = expected if isinstance(expected, str | bool) else pytest.approx(expected, 1e-4)
        assert script_results[package][1]["different_results"][case] == matcher, package


@needs_horovod
def test_horovod_checkpoint_resumes_after_upgrade_step(script_results):
    assert script_results["horovod"][0]["first_half"]["iterations"] == 6
    resumed, expected = script_results["hvd_accum"][1]["second_half"], problem.train_reference(2)
    assert_close([resumed["checkpoint"], resumed["h5"]], [expected] * 2)
    assert not np.allclose(resumed["not upgraded"], expected, 1e-3)


def list_positional_parameters(function):
    def normalize_default(default):
        if default is None or type(default).__name__ in ("ProcessSet", "_Everyone"):
            return None  # as a process set, None is the global one
        return "none" if "none" in repr(default).lower() else default

    parameters = inspect.signature(function).parameters.values()
    return [
        (p.name, normalize_default(p.default))
        for p in parameters
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]


#: The names that Horovod's modules import for internal use.
HOROVOD_INTERNAL_NAMES = {
    "LocalGradientAggregationHelper",
    "check_extension",
    "check_num_rank_power_of_2",
    "gpu_available",
    "handle_average_backwards_compatibility",
    "is_version_greater_equal_than",
    "refs_to_vars",
    "split_list",
    "vars_to_refs",
}


@needs_horovod
@pytest.mark.parametrize("submodule", ["", ".callbacks"])
@pytest.mark.parametrize("path", ["tensorflow", "tensorflow.keras", "keras"])
def test_exported_names_and_signatures_match_horovod(path, submodule):
    if path + submodule == "tensorflow.callbacks":
        submodule = ".compression"
    horovod_module, module = (
        importlib.import_module(f"{p}.{path}{submodule}") for p in ("horovod", "hvd_accum")
    )
    compared_count = 0
    for name, member in vars(horovod_module).items():
        if name.startswith("_") or name in HOROVOD_INTERNAL_NAMES or inspect.ismodule(member):
            continue
        if name.endswith("Compressor"):  # reached as Compression.none and .fp16
            continue
        assert hasattr(module, name), name
        if callable(member) and name != "init":
            for actual, expected in zip(
                list_positional_parameters(getattr(module, name)),
                list_positional_parameters(member),
                strict=True,
            ):
                required = expected[1] is inspect.Parameter.empty
                assert actual == expected or (required and actual[0] == expected[0]), name
            compared_count += 1
    assert compared_count
