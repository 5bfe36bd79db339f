"""A real S3 server for tests: SeaweedFS, on loopback. Its program `weed` must be on PATH."""

import contextlib
import importlib.util
import json
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

BUCKET = "checkpoints"
_HOST = "127.0.0.1"
_START_TIMEOUT_SECONDS = 90
_COMPONENTS = ("master", "volume", "filer", "s3")
#: By user: the secret key and the permitted actions. The user's name is the access key.
_USERS = {
    "test-writer": ("test-writer-secret", ["Admin", "Read", "Write", "List"]),
    "test-reader": ("test-reader-secret", ["Read", "List"]),
}

_IS_INSTALLED = bool(shutil.which("weed") and importlib.util.find_spec("s3fs"))
_SKIP_REASON = "needs s3fs, and SeaweedFS's weed on PATH"
needs_s3_server = pytest.mark.skipif(not _IS_INSTALLED, reason=_SKIP_REASON)


class S3Server:
    """A server with one bucket, which keeps its port and its objects across `stop` and `start`."""

    def __init__(self, directory):
        self._directory = Path(directory)
        flags = [f"-{name}.port{suffix}" for name in _COMPONENTS for suffix in ("", ".grpc")]
        self._ports = dict(zip(flags, _find_free_ports(len(flags))))
        self._process = None
        self.url = f"s3://{BUCKET}"
        #: The environment variables with which s3fs writes to this server.
        self.environment = self._make_environment("test-writer")
        self.read_only_environment = self._make_environment("test-reader")

    def _make_environment(self, user):
        return {
            "AWS_ENDPOINT_URL": f"http://{_HOST}:{self._ports['-s3.port']}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": _USERS[user][0],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def make_client(self):
        """Return a botocore client that does not depend on this process's credentials."""
        import botocore.config
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            region_name=self.environment["AWS_DEFAULT_REGION"],
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            config=botocore.config.Config(retries={"max_attempts": 0}, read_timeout=20),
        )

    def list_keys(self, prefix=""):
        response = self.make_client().list_objects_v2(Bucket=BUCKET, Prefix=prefix)
        return [entry["Key"] for entry in response.get("Contents", [])]

    def start(self):
        """Start the server, and return once the bucket accepts writes."""
        identities = [
            {
                "name": user,
                "credentials": [{"accessKey": user, "secretKey": secret}],
                "actions": actions,
            }
            for user, (secret, actions) in _USERS.items()
        ]
        (self._directory / "s3.json").write_text(json.dumps({"identities": identities}))
        command = [
            *("weed", "server", "-dir=.", f"-ip={_HOST}", f"-ip.bind={_HOST}"),
            *("-master.telemetry=false", "-master.electionTimeout=300ms"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                command, cwd=self._directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._wait_until_writable()

    def _wait_until_writable(self):
        from botocore.exceptions import BotoCoreError, ClientError

        client, deadline = self.make_client(), time.monotonic() + _START_TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BotoCoreError, ClientError):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="probe", Body=b"probe")
                client.delete_object(Bucket=BUCKET, Key="probe")
                return
            time.sleep(0.1)
        log = (self._directory / "log").read_text(errors="replace")
        raise AssertionError(f"SeaweedFS did not start:\n{log[-3000:]}")

    def stop(self):
        """Kill the server, so that connections are refused."""
        if self._process:
            self._process.kill()
            self._process.wait()
        for name in _COMPONENTS:  # SeaweedFS has no flag for the directory of these sockets
            port = self._ports[f"-{name}.port.grpc"]
            Path(f"/tmp/seaweedfs-{name}-grpc-{port}.sock").unlink(missing_ok=True)


def _find_free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def run_s3_server():
    """Yield a running `S3Server`. Pass its `environment` to the jobs that use its `url`.

    The test is skipped if SeaweedFS or s3fs is not installed.
    """
    if not _IS_INSTALLED:
        pytest.skip(_SKIP_REASON)
    with tempfile.TemporaryDirectory() as directory:
        server = S3Server(directory)
        try:
            server.start()
            yield server
        finally:
            server.stop()
