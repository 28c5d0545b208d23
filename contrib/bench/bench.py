"""Times slicefs beside its peers, interleaved and in fresh processes, and prints the ratios."""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import tensorstore as ts
from rows import ROWS, Case, Peer, Row
from support.proxy import Proxy
from support.s3_server import S3Server, client_environment
from volumes import Volumes

HERE = Path(__file__).resolve().parent
TARGET = HERE.parent.parent / "target"
Results = dict[str, list[dict[str, float]]]


@contextmanager
def slow_bucket(volumes: Volumes) -> Iterator[None]:
    """Serves A and C from MinIO on loopback, through a proxy that delays each request by 30 ms."""
    with tempfile.TemporaryDirectory(dir=volumes.folder) as folder, S3Server(Path(folder)) as server:
        os.environ.update(client_environment(server.port))
        spec = {"driver": "s3", "bucket": "private", "endpoint": os.environ["AWS_ENDPOINT_URL"]}
        spec |= {"aws_region": os.environ["AWS_REGION"]}
        bucket = ts.KvStore.open({**spec, "aws_credentials": {"type": "environment"}}).result()
        for file in (file for store in "AC" for file in (volumes / store).rglob("*") if file.is_file()):
            bucket[str(file.relative_to(volumes.folder))] = file.read_bytes()
        with Proxy(server.port, 0.03, []) as proxy:
            os.environ.update(client_environment(proxy.port))
            yield


def measure(cases: list[Case], options: argparse.Namespace) -> Results:
    """The first round checks the voxels and warms the page cache. Its times are not used."""
    results: Results = {case.key: [] for case in cases}
    for number in range(options.rounds + 1):
        print(f"round {number} of {options.rounds}" if number else "checking the voxels", file=sys.stderr)
        for case in random.Random(number).sample(cases, len(cases)):
            request = json.dumps([[str(options.folder), str(options.binary), number == 0], case.method, case.arguments])
            done = subprocess.run([sys.executable, HERE / "work.py", request], stdout=subprocess.PIPE, check=True)
            results[case.key] += [json.loads(done.stdout)] if number else []
    return results


def seconds(results: Results, case: Case) -> float:
    return statistics.median(figures["seconds"] for figures in results[case.key])


def peer_seconds(results: Results, peer: Peer) -> float:
    return peer.scale * min(seconds(results, case) for case in peer.cases)


def print_table(rows: list[Row], results: Results) -> None:
    print("| Work | slicefs (s) | Beside | Its time (s) | Ratio | Target |\n|---|--:|---|--:|--:|--:|")
    for row in rows:
        ours = seconds(results, row.ours)
        worst = {name: max(figures[name] for figures in results[row.ours.key]) for name in row.shown}
        notes = [
            f"peak {value:.0f} MiB" if name == "peak" else f"{value / row.chunks:.2f} {name[:-1]}s per chunk"
            for name, value in worst.items()
        ]
        first = f"{row.label}{f' ({text})' if (text := ', '.join(notes)) else ''} | {ours:.3f}"
        if not row.peers:
            print(f"| {first} | | | | |")
        for peer in row.peers:
            theirs = peer_seconds(results, peer)
            target = f"{peer.target:.2f}{' missed' if ours / theirs > peer.target else ''}" if peer.target else ""
            print(f"| {first} | {peer.label} | {theirs:.3f} | {ours / theirs:.2f} | {target} |")
            first = "|"


def draw_chart(rows: list[Row], results: Results, path: Path) -> None:
    """One bar for each row whose first peer is a library."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.peers and re.search("tensorstore|wkw", row.peers[0].label)]
    ratios = [seconds(results, row.ours) / peer_seconds(results, row.peers[0]) for row in rows]
    figure = Figure(figsize=(9, 1 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.label.replace('`', '')}  vs  {row.peers[0].label}" for row in rows]
    axes.bar_label(axes.barh(labels, ratios, color="#2b7bba"), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="slicefs' time / the peer's time (lower is better)", ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "slicefs"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench/run", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the rows that match this regular expression")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N", help="default: 5")
    parser.add_argument("--chart", type=Path, help="also draw the ratios into this SVG file")
    parser.add_argument("--binary", type=Path, default=TARGET / "release/slicefs", help="another build of slicefs")
    options = parser.parse_args(namespace=argparse.Namespace(folder=TARGET / "bench"))
    rows = [row for row in ROWS if re.search(options.pattern, row.label)]
    every = (case for row in rows for cases in [[row.ours], *(peer.cases for peer in row.peers)] for case in cases)
    cases = list({case.key: case for case in every}.values())
    is_remote = any("bucket" in case.arguments for case in cases)
    with slow_bucket(Volumes(options.folder / "volumes")) if is_remote else nullcontext():
        results = measure(cases, options)
    shutil.rmtree(options.folder / "spent", ignore_errors=True)
    (options.folder / "results.json").write_text(json.dumps(results, indent=1))
    print_table(rows, results)
    if options.chart:
        draw_chart(rows, results, options.chart)


if __name__ == "__main__":
    main()
