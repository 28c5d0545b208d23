"""What is compared with what, and the targets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import reads
import writes


@dataclass(frozen=True)
class Case:
    """A function of `reads` or `writes`, with its arguments."""

    function: Callable[..., None]
    arguments: dict[str, Any]
    # It is run with the binary of --baseline.
    is_baseline: bool = False

    @property
    def key(self) -> str:
        words = [self.function.__name__, *(f"{name}={value}" for name, value in self.arguments.items())]
        return " ".join([*words, "baseline"] if self.is_baseline else words)

    @property
    def baseline(self) -> "Case":
        return Case(self.function, self.arguments, True)


def case(function: Callable[..., None], **arguments: Any) -> Case:
    return Case(function, arguments)


@dataclass
class Peer:
    """The fastest of `cases` counts, or else their sum."""

    label: str
    cases: list[Case]
    # The largest ratio of slicefs' time to this one that is aimed for.
    target: float | None = None
    is_sum: bool = False


@dataclass
class Row:
    """A row without peers measures memory, and is run once."""

    label: str
    ours: Case
    peers: list[Peer] = field(default_factory=list)
    # Further figures of slicefs, as `report.NOTES` names them.
    notes: list[str] = field(default_factory=list)


def slices(store: str, **more: str) -> Peer:
    return Peer("tensorstore, slice by slice", [case(reads.tensorstore_slices, store=store, **more)])


def slabs(store: str, target: float | None = None, **more: str) -> Peer:
    return Peer("tensorstore, slabs", [case(reads.tensorstore_slabs, store=store, **more)], target)


def decoding(store: str, target: float | None) -> Peer:
    return Peer("decoding alone", [case(reads.decode_alone, store=store)], target)


def sweep(store: str, layout: str, name: str) -> Row:
    zarr = [case(reads.zarr_slabs, store=store)]
    peers = [Peer("best library, slabs", slabs(store).cases + zarr, 0.85)]
    if layout == "raw":
        peers += [slices(store), decoding("B", None) if store == "B" else decoding("A", 1.35)]
    notes = ["serial"] if layout == "raw" else []
    return Row(f"Sweep {store} as {name}", case(reads.sweep, store=store, layout=layout), peers, notes)


def box(name: str, how: str, target: float | None, *flags: str) -> Row:
    cases = [case(reads.tensorstore_box), case(reads.box, name=name, is_mounted=False)]
    peer = Peer("tensorstore plus a local file", cases, target, is_sum=True)
    ours = case(reads.box, name=name, is_mounted=True, flags=flags)
    return Row(f"A box of 4 chunks {how}", ours, [peer], ["decoded", "unused"])


def write(label: str, store: str, cache: str, peer: Peer) -> Row:
    encoding = Peer("encoding alone", [case(writes.encode_alone, store=store)])
    return Row(label, case(writes.write, store=store, cache=cache), [peer, encoding], ["encoded", "peak"])


def program(command: str, count: int, target: float | None) -> Row:
    ours, exported = (case(reads.copy_slices, program=command, count=count, is_mounted=each) for each in (True, False))
    return Row(f"`{command}` on {count} slices", ours, [Peer("exported files", [exported], target)])


def memory(label: str, function: Callable[..., None], **arguments: str) -> Row:
    return Row(f"{label}, 384 MiB cache", case(function, cache="384M", **arguments), notes=["peak"])


LAYOUTS = {"raw": "`.raw`", "tif": "`.tif`", "volume": "`volume.raw`"}
FORMATS = {"n5": "N5, gzip", "precomputed-gzip": "precomputed, gzip shards", "precomputed": "precomputed, raw"}
ORDERS = {"first": "First slice", "random": "64 random slices", "xz": "`xz` sweep", "yz": "`yz` sweep"}
ROWS = [
    *(sweep(store, layout, name) for store in "ABC" for layout, name in LAYOUTS.items()),
    Row(
        "Sweep D, 128 MiB cache",
        case(reads.sweep, store="D", cache="128M"),
        [slabs("D"), decoding("D", 1.8)],
        ["decoded", "peak"],
    ),
    Row("Sweep A from the disk", case(reads.sweep, store="A", place="evicted"), [slabs("A", place="evicted")]),
    Row("Sweep A with `--edits`", case(reads.sweep_with_edits), [slabs("A")]),
    Row("Sweep A in 8 KiB reads", case(reads.sweep, store="A", layout="small"), [slabs("A")]),
    Row("Sweep labels, 99% absent", case(reads.sweep, store="labels"), [slabs("labels"), slices("labels")]),
    *(Row(f"Sweep {name}", case(reads.sweep, store=store), [slabs(store)]) for store, name in FORMATS.items()),
    Row("Sweep WKW, LZ4", case(reads.sweep, store="wkw"), [Peer("wkw, slabs", [case(reads.wkw_slabs)])]),
    Row("Sweep HDF5, gzip", case(reads.sweep, store="A.h5"), [Peer("h5py, slabs", [case(reads.h5py_slabs)], 0.5)]),
    *(
        Row(
            f"Sweep {store} on S3, +30 ms",
            case(reads.sweep, store=store, place="bucket"),
            [slabs(store, 0.85, place="bucket")],
        )
        for store in "AC"
    ),
    *(
        Row(f"{name} of A", case(reads.sweep, store="A", order=order), [slices("A", order=order)])
        for order, name in ORDERS.items()
    ),
    Row(
        "200 random tiles of `volume.ome.tif`",
        case(reads.ome_tiles),
        [Peer("tensorstore, with a cache", [case(reads.tensorstore_tiles)], 1)],
    ),
    box("volume.mha", "by ITK", None),
    box("volume.npy", "by `mmap`", None),
    box("volume.raw", "by 8,192 `pread` calls", 2),
    box("volume.raw", "by `pread`, with `--buffered`", None, "--buffered"),
    program("tiffcp", 64, 1.4),
    program("vips copy", 16, None),
    Row(
        "List and stat 100,000 slices",
        case(reads.list_slices, is_mounted=True),
        [Peer("exported files", [case(reads.list_slices, is_mounted=False)])],
    ),
    write(
        "Write A", "A", "1G", Peer("tensorstore, transactions", [case(writes.tensorstore_transactions, store="A")], 0.9)
    ),
    write(
        "Write D, 128 MiB cache",
        "D",
        "128M",
        Peer("tensorstore, whole", [case(writes.tensorstore_whole, store="D")], 1.25),
    ),
    Row(
        "Import A from TIFF files",
        case(writes.run_import, source="tiffs", store="A"),
        [Peer("tifffile and tensorstore", [case(writes.tensorstore_import)], 0.8)],
    ),
    Row(
        "Rechunk A, Zarr to Zarr",
        case(writes.run_import, source="A", store="A", chunks=writes.RECHUNKED),
        [Peer("tensorstore, slabs", [case(writes.tensorstore_rechunk)])],
    ),
    memory("Sweep 2 GiB", reads.sweep, store="long"),
    memory("Write 2 GiB", writes.write, store="long"),
    memory("Import 2 GiB", writes.run_import, source="long-tiffs", store="long"),
    memory("Three sweeps, a writer and 100,000 names at once", writes.mix),
]
