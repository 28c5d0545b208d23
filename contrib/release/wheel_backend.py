"""The build backend that pip uses: maturin's, with the man pages and completions added to its wheel.

The program prints those itself, so they exist only after maturin has built it.

Run as `wheel_backend.py WHEEL [DOCUMENT...]`, it adds them to a wheel that `maturin build` has made,
and puts the documents in share/doc/slicefs.
"""

from __future__ import annotations

import base64
import hashlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

# maturin would warn that the backend has another name than its own.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def __getattr__(hook: str) -> Any:
    """Every hook that is not defined here is maturin's."""
    import maturin

    return getattr(maturin, hook)


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    import maturin

    name: str = maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    add_manuals(Path(wheel_directory, name))
    return name


def add_manuals(wheel: Path, documents: Sequence[Path] = ()) -> None:
    with ZipFile(wheel) as archive:
        entries = {info.filename: (info, archive.read(info)) for info in archive.infolist()}
    name_and_version = "-".join(wheel.name.split("-")[:2])
    _, program = entries[f"{name_and_version}.data/scripts/slicefs"]
    record, _ = entries.pop(f"{name_and_version}.dist-info/RECORD")

    for path, content in shared_files(program, documents).items():
        info = ZipInfo(f"{name_and_version}.data/data/{path}", record.date_time)
        info.compress_type = record.compress_type
        info.external_attr = (stat.S_IFREG | 0o644) << 16
        entries[info.filename] = (info, content)

    lines = []
    with ZipFile(wheel, "w") as archive:
        for info, content in entries.values():
            archive.writestr(info, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
            lines.append(f"{info.filename},sha256={digest},{len(content)}\n")
        archive.writestr(record, "".join(lines) + f"{record.filename},,\n")


def shared_files(program: bytes, documents: Sequence[Path]) -> dict[str, bytes]:
    """The content of each file under `share`, by its path."""
    # Under the project, because clusters often forbid running programs from /tmp.
    target = Path(os.environ.get("CARGO_TARGET_DIR", "target"))
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target) as name:
        prefix = Path(name).resolve()
        (prefix / "slicefs").write_bytes(program)
        (prefix / "slicefs").chmod(0o755)
        subprocess.run([prefix / "slicefs", "manuals", prefix / "share"], check=True)
        (prefix / "share/doc/slicefs").mkdir(parents=True)
        for document in documents:
            shutil.copy(document, prefix / "share/doc/slicefs")
        files = sorted(path for path in (prefix / "share").rglob("*") if path.is_file())
        return {str(path.relative_to(prefix)): path.read_bytes() for path in files}


if __name__ == "__main__":
    add_manuals(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
