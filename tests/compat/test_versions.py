"""Unsupported Keras versions are rejected at installation and at import."""

import importlib.metadata
import sys

import pytest
from jobs import run_command
from packaging.requirements import Requirement


@pytest.mark.parametrize(
    ("version", "is_supported"),
    [("2.15.0", True), ("3.0.5", False), ("3.6.0", False), ("3.7.0", True), ("3.16.0", True)],
)
def test_requirement_and_import_reject_unsupported_keras(version, is_supported, tmp_path):
    requirements = map(Requirement, importlib.metadata.requires("hvd-accum"))
    assert (version in next(r for r in requirements if r.name == "keras").specifier) == is_supported

    (tmp_path / "keras-0.dist-info").mkdir()
    (tmp_path / "keras-0.dist-info" / "METADATA").write_text(f"Name: keras\nVersion: {version}\n")
    job = run_command([sys.executable, "-c", "import hvd_accum"], cwd=tmp_path)
    assert (job.status == 0, "pip install 'keras>=3.7'" in job.output) == (
        is_supported,
        not is_supported,
    )
