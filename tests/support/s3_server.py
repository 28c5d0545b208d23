"""An S3 server on loopback, for the tests and the benchmark.

It is MiniStack, which comes from PyPI, or MinIO, which is faster and has to be installed. The tests
use MiniStack unless SLICEFS_TEST_MINIO is set. There are two buckets: `private`, and `public`, which
anybody may list, read and write.

Run as a script, it prints its port and serves until standard input closes.
"""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

KEY_ID = "test-key-id"
SECRET_KEY = "test-secret-key"
TOOLS = Path(__file__).resolve().parents[2] / "target/tools/minio/bin"
MINIO = shutil.which("minio", path=f"{TOOLS}:{os.environ['PATH']}")
TESTS_USE_MINIO = bool(os.environ.get("SLICEFS_TEST_MINIO"))


def reserve_port() -> socket.socket:
    """Bound and not listening, it keeps other programs off a port while its server is not running."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def client_environment(port: int) -> dict[str, str]:
    """What an S3 client needs to reach the server, or a proxy for it, on `port`."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class S3Server:
    def __init__(self, directory: Path, use_minio: bool = MINIO is not None) -> None:
        self.directory, self.use_minio = directory, use_minio
        self.reservation = reserve_port()
        self.port: int = self.reservation.getsockname()[1]

    def __enter__(self) -> Self:
        (self.directory / "data").mkdir(parents=True)
        self.start()
        statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": "arn:aws:s3:::public*"}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]}).encode()
        if not (self.send("GET", "private") and self.send("PUT", "public?policy=", policy)):
            self.kill()
            raise RuntimeError(f"the server refused to make the buckets; see {self.directory}/log")
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.reservation.close()

    def start(self) -> None:
        """Also starts it again after `kill`, with the same port and objects."""
        if self.use_minio:
            self.start_minio()
        else:
            self.start_ministack()
        deadline = time.monotonic() + 120
        while not self.send("GET", ""):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the S3 server did not start: {(self.directory / 'log').read_text()}")
            time.sleep(0.05)
        # Each time, because MiniStack forgets empty buckets. MinIO refuses to make one again.
        for bucket in ["private", "public"]:
            self.send("PUT", bucket)

    def launch(self, command: list[str], environment: dict[str, str], descriptors: tuple[int, ...] = ()) -> None:
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=descriptors
            )

    def start_ministack(self) -> None:
        environment = {
            "HOME": str(self.directory),
            "SERVICES": "s3",
            "S3_PERSIST": "1",
            "S3_DATA_DIR": str(self.directory / "data"),
            "LOG_LEVEL": "WARNING",
        }
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            script = Path(__file__).with_name("ministack_s3.py")
            self.launch([sys.executable, "-P", str(script), str(listener.fileno())], environment, (listener.fileno(),))

    def start_minio(self) -> None:
        if MINIO is None:
            raise RuntimeError("MinIO is not installed; run contrib/dev/install-s3-server")
        environment = {
            "HOME": str(self.directory),
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            # Its default depends on the machine's memory, and turns requests away on a small one.
            "MINIO_API_REQUESTS_MAX": "1024",
        }
        address = f"127.0.0.1:{self.port}"
        self.launch([MINIO, "server", "--quiet", "--address", address, str(self.directory / "data")], environment)

    def kill(self) -> None:
        """Ends it at once, with no answer to the requests that are under way."""
        if self.use_minio:
            self.process.kill()
        self.process.communicate(b"end")

    def send(self, method: str, path: str, body: bytes = b"", header: str = "Accept: */*") -> bool:
        """Whether a request that curl signs succeeds."""
        command = ["curl", "-q", "--silent", "--fail", "--noproxy", "*", "--max-time", "90", "--request", method]
        command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY_ID}:{SECRET_KEY}", "--header", header]
        command += ["--header", f"x-amz-content-sha256: {hashlib.sha256(body).hexdigest()}", "--data-binary", "@-"]
        command += ["--header", "Content-Type: application/octet-stream", f"http://127.0.0.1:{self.port}/{path}"]
        return subprocess.run(command, input=body, capture_output=True, check=False).returncode == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, S3Server(Path(folder), TESTS_USE_MINIO) as server:
        print(server.port, flush=True)
        sys.stdin.read()
