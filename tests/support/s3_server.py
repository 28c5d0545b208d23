"""MinIO on loopback, for the tests and the benchmark.

It has two buckets: `private`, and `public`, which anybody may list, read and write.
Run as `s3_server.py DIRECTORY`, it prints its port and serves until standard input closes.
"""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Self

KEY_ID = "test-key-id"
SECRET_KEY = "test-secret-key"
TOOLS = Path(__file__).resolve().parents[2] / "target/tools/minio/bin"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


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
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.port = free_port()

    def __enter__(self) -> Self:
        (self.directory / "data").mkdir(parents=True)
        self.start()
        statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": "arn:aws:s3:::public*"}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]}).encode()
        if not (
            self.send("PUT", "private") and self.send("PUT", "public") and self.send("PUT", "public?policy=", policy)
        ):
            self.kill()
            raise RuntimeError(f"MinIO refused to make the buckets; see {self.directory}/log")
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        """Also starts it again after `kill`, with the same port and objects."""
        minio = shutil.which("minio", path=f"{TOOLS}:{os.environ['PATH']}")
        if minio is None:
            raise RuntimeError("there is no S3 server to test with; run contrib/install-s3-server")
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
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", str(self.directory / "data")]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not self.send("GET", ""):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"MinIO did not start: {(self.directory / 'log').read_text()}")
            time.sleep(0.05)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def send(self, method: str, path: str, body: bytes = b"", header: str = "Accept: */*") -> bool:
        """Whether a request that curl signs succeeds."""
        command = ["curl", "-q", "--silent", "--fail", "--noproxy", "*", "--max-time", "30", "--request", method]
        command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY_ID}:{SECRET_KEY}", "--header", header]
        command += ["--header", f"x-amz-content-sha256: {hashlib.sha256(body).hexdigest()}", "--data-binary", "@-"]
        command += ["--header", "Content-Type: application/octet-stream", f"http://127.0.0.1:{self.port}/{path}"]
        return subprocess.run(command, input=body, capture_output=True, check=False).returncode == 0


if __name__ == "__main__":
    with S3Server(Path(sys.argv[1])) as server:
        print(server.port, flush=True)
        sys.stdin.read()
