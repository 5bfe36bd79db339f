"""A runner for the Horovod scripts in this directory, with PACKAGE substituted in their imports.

Each script stores the values to compare in `results`, and may write to `output_directory`.

Usage: run.py PACKAGE OUTPUT_DIRECTORY SCRIPT...
"""

import importlib
import pickle
import re
import runpy
import sys
import tempfile
from pathlib import Path


def run_script(name, package, output_directory):
    source = Path(__file__).with_name(f"{name}.py").read_text()
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, f"{name}.py")
        path.write_text(re.sub(r"(?m)^(import|from) horovod\b", rf"\1 {package}", source))
        return runpy.run_path(str(path), {"output_directory": Path(output_directory)})["results"]


if __name__ == "__main__":
    package, output_directory, *names = sys.argv[1:]
    sys.path[0] = str(Path(__file__).parents[1])
    results = {name: run_script(name, package, output_directory) for name in names}
    rank = importlib.import_module(f"{package}.tensorflow").rank()
    Path(output_directory, f"{package}{rank}.pickle").write_bytes(pickle.dumps(results))
