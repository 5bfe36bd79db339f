"""Never edit or rename this file: a hash of its bytes names the directory of the elastic state."""

from .write_fixtures import run_elastic_job

run_elastic_job()
