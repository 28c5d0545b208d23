"""Times slicefs beside its peers, interleaved and in fresh processes, and prints the ratios."""

import argparse
import json
import multiprocessing
import os
import random
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

from report import Results, draw_chart, print_table
from rows import ROWS, Case, Row, case
from support.proxy import Proxy
from support.s3_server import S3Server, client_environment
from work import Figures, ProgramFailed, Work, upload

TARGET = Path(__file__).resolve().parents[3] / "target"
# Each case is forked from a process that has imported the libraries, and has never used them.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["rows"])


def perform(case: Case, options: argparse.Namespace, is_checked: bool, environment: dict[str, str]) -> Figures:
    os.environ.update(environment)
    work = Work(options.folder, options.baseline if case.is_baseline else options.binary, is_checked)
    return work.perform(case.function, case.arguments)


def in_fresh_process(case: Case, options: argparse.Namespace, is_checked: bool) -> Figures:
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(perform, case, options, is_checked, dict(os.environ)).result()


@contextmanager
def slow_bucket(options: argparse.Namespace) -> Iterator[None]:
    """Serves A and C from MinIO on loopback, through a proxy that delays each request by 30 ms."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, S3Server(Path(folder)) as server:
        os.environ.update(client_environment(server.port))
        in_fresh_process(case(upload, stores=["A", "C"]), options, False)
        with Proxy(server.port, 0.03, []) as proxy:
            os.environ.update(client_environment(proxy.port))
            yield


def cases_of(rows: list[Row], options: argparse.Namespace, number: int) -> list[Case]:
    """Those of one row are run one after the other, in another order each round."""
    cases: dict[str, Case] = {}
    for row in rows:
        group = [row.ours, *(case for peer in row.peers for case in peer.cases)]
        group += [row.ours.baseline] if options.baseline else []
        random.Random(f"{number} {row.label}").shuffle(group)
        cases |= {case.key: case for case in group}
    return list(cases.values())


def measure(rows: list[Row], options: argparse.Namespace) -> Results:
    """Round 0 checks the voxels. Only the rows of memory take their figures from it."""
    results: Results = {}
    timed = [row for row in rows if row.peers]
    unable = set()
    for number in range(1 if options.unchecked else 0, options.rounds + 1):
        print(f"round {number} of {options.rounds}" if number else "checking the voxels", file=sys.stderr)
        kept = {each.key for each in cases_of(timed if number else [row for row in rows if not row.peers], options, 0)}
        for each in cases_of(timed if number else rows, options, number):
            if each.key in unable:
                continue
            try:
                figures = in_fresh_process(each, options, number == 0)
            except (ProgramFailed, OSError) as error:
                if not each.is_baseline:
                    raise
                print(f"the baseline cannot do `{each.key}`: {str(error).strip()}", file=sys.stderr)
                unable.add(each.key)
                continue
            if each.key in kept:
                results.setdefault(each.key, []).append(figures)
        (options.folder / "results.json").write_text(json.dumps(results, indent=1))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/dev/bench/run", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the rows that match this regular expression")
    parser.add_argument("--rounds", type=int, default=5, choices=range(100), metavar="N", help="default: 5")
    parser.add_argument("--chart", type=Path, help="also draw the ratios into this SVG file")
    parser.add_argument("--binary", type=Path, default=TARGET / "release/slicefs", help="the slicefs to measure")
    parser.add_argument("--baseline", type=Path, help="another build of slicefs, to measure in turns with it")
    parser.add_argument("--unchecked", action="store_true", help="leave out the round that checks voxels and memory")
    parser.add_argument("--targets", action="store_true", help="show the ratios that are aimed for")
    options = parser.parse_args(namespace=argparse.Namespace(folder=TARGET / "bench"))
    rows = [row for row in ROWS if re.search(options.pattern, row.label)]
    if not rows:
        parser.error("no row matches; there are:\n" + "\n".join(row.label for row in ROWS))
    options.folder.mkdir(parents=True, exist_ok=True)
    is_remote = any(row.ours.arguments.get("place") == "bucket" for row in rows)
    with slow_bucket(options) if is_remote else nullcontext():
        results = measure(rows, options)
    shutil.rmtree(options.folder / "spent", ignore_errors=True)
    rows = [row for row in rows if row.ours.key in results]
    print_table(rows, results, options.targets)
    if options.chart:
        draw_chart(rows, results, options.chart)


if __name__ == "__main__":
    main()
