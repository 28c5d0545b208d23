"""Turning the figures of all rounds into a table and a chart."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from rows import Case, Peer, Row
from work import Figures

# The figures of each round, by the key of their case.
Results = dict[str, list[Figures]]


def serial_share(shares: list[float]) -> str:
    share = median(shares)
    return f"{share:.0%} serial: {1 / (share + (1 - share) / 16):.1f} x on 16 cores"


NOTES: dict[str, Callable[[list[float]], str]] = {
    "decoded": lambda counts: f"{max(counts):,.0f} decodes",
    "encoded": lambda counts: f"{max(counts):,.0f} encodes",
    "unused": lambda sizes: f"{max(sizes):g} MiB unused",
    "peak": lambda sizes: f"peak {max(sizes):.0f} MiB",
    "serial": serial_share,
}


def seconds(results: Results, case: Case) -> list[float]:
    return [figures["seconds"] for figures in results[case.key]]


def peer_seconds(results: Results, peer: Peer) -> list[float]:
    times = [seconds(results, case) for case in peer.cases]
    return list(np.sum(times, axis=0)) if peer.is_sum else min(times, key=median)


def ratio(ours: list[float], theirs: list[float]) -> tuple[float, float, float]:
    """The median of the rounds' ratios, and the ends of a sign test's interval for it.

    The interval has a confidence of at least 90% from five rounds on. With fewer it is the range.
    """
    ratios = sorted(np.divide(ours, theirs))
    count, left_out = len(ratios), 0
    while 2 * sum(math.comb(count, below) for below in range(left_out + 2)) <= 0.1 * 2**count:
        left_out += 1
    return median(ratios), ratios[left_out], ratios[-1 - left_out]


def ratio_text(ours: list[float], theirs: list[float]) -> str:
    middle, low, high = ratio(ours, theirs)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})" if len(ours) > 1 else f"{middle:.2f}"


def notes_of(row: Row, rounds: list[Figures]) -> str:
    return ", ".join(NOTES[name]([figures[name] for figures in rounds]) for name in row.notes)


def print_table(rows: list[Row], results: Results, with_targets: bool) -> None:
    print("| Work | slicefs (s) | Beside | Its time (s) | Ratio | Notes |\n|---|--:|---|--:|--:|---|")
    for row in rows:
        ours = seconds(results, row.ours)
        lines = []
        for peer in row.peers:
            theirs = peer_seconds(results, peer)
            text = ratio_text(ours, theirs)
            if with_targets and peer.target:
                text += f" {'>' if ratio(ours, theirs)[0] > peer.target else '<='} {peer.target}"
            lines.append([peer.label, f"{median(theirs):.3f}", text, ""])
        lines = lines or [["", "", "", ""]]
        lines[0][-1] = notes_of(row, results[row.ours.key])
        if rounds := results.get(row.ours.baseline.key):
            theirs = seconds(results, row.ours.baseline)
            lines.append(["the baseline", f"{median(theirs):.3f}", ratio_text(ours, theirs), notes_of(row, rounds)])
        first = [row.label, f"{median(ours):.3f}"]
        for line in lines:
            print("|" + "".join(f" {cell} |" if cell else " |" for cell in [*first, *line]))
            first = ["", ""]


def draw_chart(rows: list[Row], results: Results, path: Path) -> None:
    """Each row's ratio to its first peer, with its interval."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.peers]
    middle, low, high = np.transpose(
        [ratio(seconds(results, row.ours), peer_seconds(results, row.peers[0])) for row in rows]
    )
    figure = Figure(figsize=(9, 1 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.label.replace('`', '')}  vs  {row.peers[0].label}" for row in rows]
    axes.barh(labels, middle - 1, left=1, xerr=[middle - low, high - middle], color="#2b7bba", ecolor="#555555")
    for number, (value, end) in enumerate(zip(middle, high, strict=True)):
        axes.text(1.06 * max(end, 1), number, f"{value:.2f}", va="center")
    axes.axvline(1, color="black", linewidth=1)
    ticks = [2.0**power for power in range(math.floor(np.log2(low.min())), math.ceil(np.log2(high.max())) + 2)]
    axes.set(xscale="log", xlabel="slicefs' time / the other's (left is faster)", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "slicefs"}):
        figure.savefig(path, metadata={"Date": None})
