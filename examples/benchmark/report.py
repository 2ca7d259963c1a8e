"""The results as Markdown and as a plot."""

import itertools
import math
import statistics
from pathlib import Path

from selective import DELTA_RULE_SHAPE, PASSES

PEERS = ("torch", "compiled", "CUB")
TABLES = {"cases": PEERS, "sums": ("torch", "CUB", "two kernels"), "corners": ("torch",)}
TABLES |= {"operators": (), "models": ("torch",), "wide": ("torch",)}
TABLES |= {"rows": ("torch", "compiled")}
TABLES |= {"loops": ("Python loop", "lax.scan"), "CPU loops": ()}
MOST_PEER_RATIO = 1.03  # of a large call's time to a peer's
OPTIONS = ("mask", "offsets", "resets")


def _table(headings, rows) -> str:
    lines = [headings, ["---"] + ["--:"] * (len(headings) - 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _bold_if(is_bold: bool, cell: str) -> str:
    return f"**{cell}**" if is_bold else cell


def _row(case: dict, peers: tuple[str, ...] = PEERS) -> list[str]:
    times = case["microseconds"]
    cells = [
        "" if time is None else f"{time:,.{int(time < 100)}f}"
        for time in map(times.get, ("copy", "gpuscan", *peers))
    ]
    for column, peer in enumerate(peers, start=2):
        if times.get(peer, times["gpuscan"]) < times["gpuscan"]:
            cells[column] = f"**{cells[column]}**"
    return [case["name"], f"{case['share']:.2f}", *cells]


def _cases(cases: list[dict], peers: tuple[str, ...]) -> str:
    return _table(["Case", "Share", "copy", "gpuscan", *peers], [_row(c, peers) for c in cases])


def sweep_figures(cases: list[dict]) -> tuple[float, float, float, int, int]:
    """The median share, the tenth percentile, the worst, and losses to torch out of how many."""
    shares = [case["share"] for case in cases]
    timed = [case["microseconds"] for case in cases if "torch" in case["microseconds"]]
    losses = sum(times["gpuscan"] > MOST_PEER_RATIO * times["torch"] for times in timed)
    tenth = statistics.quantiles(shares, n=10)[0]
    return statistics.median(shares), tenth, min(shares), losses, len(timed)


def _sweeps(sweeps: dict[str, list[dict]]) -> str:
    headings = ["Share", "Median", "Tenth percentile", "Worst", "Over 3% slower than torch"]
    rows = []
    for name, cases in sweeps.items():
        *shares, losses, timed = sweep_figures(cases)
        seed = f"Seed {name.split()[1]}"
        rows.append([seed, *[f"{share:.2f}" for share in shares], f"{losses} of {timed}"])
    slowest = sorted(itertools.chain(*sweeps.values()), key=lambda case: case["share"])[:8]
    return f"{_table(headings, rows)}\n{_cases(slowest, ('torch',))}"


def _ratio_row(name: str, ours: float, other: float) -> list[str]:
    return [name, f"{ours:.1f}", _bold_if(other < ours, f"{other:.1f}"), f"{ours / other:.2f}"]


def _gradients(cases: list[dict]) -> str:
    """A row for each plain case."""
    by_name, rows = {case["name"]: case for case in cases}, []
    for plain in (case for case in cases if "," not in case["name"]):
        others = (by_name.get(f"{plain['name']}, {option}") for option in OPTIONS)
        rows.append(_row(plain, ("torch",)) + [f"{c['share']:.2f}" if c else "" for c in others])
    headings = ["Forward and backward", "Share", "copy", "gpuscan", "torch"]
    return _table([*headings, *[f"`{option}`" for option in OPTIONS]], rows)


def _segments(cases: list[dict]) -> str:
    """A row for each input. A cell is a share, or where there is a peer both times."""
    rows: dict[str, dict[str, str]] = {}
    for case in cases:
        (function, input), times = case["name"].split(": "), case["microseconds"]
        cell = f"{case['share']:.2f}"
        if "torch" in times:
            theirs = _bold_if(times["torch"] < times["gpuscan"], f"{times['torch']:,.0f}")
            cell = f"{times['gpuscan']:,.0f} / {theirs}"
        rows.setdefault(input, {})[function] = cell
    headings = ["Dtype, segments, columns", *next(iter(rows.values()))]
    return _table(headings, [[input, *cells.values()] for input, cells in rows.items()])


def _selective(cases: list[dict], peer: str) -> str:
    """A ratio is the peer's time over ours."""
    headings = [f"{name}, {column}" for name in PASSES for column in ("gpuscan", peer, "ratio")]
    has_memory, rows = "megabytes" in cases[0]["gpuscan"], []
    for case in cases:
        ours, cells = case["gpuscan"], [case["name"]]
        theirs = case["peer"] or dict.fromkeys(ours, math.nan)
        for name in PASSES:
            cells += [f"{ours[name]:,.0f}", f"{theirs[name]:,.0f}"]
            cells.append(f"{theirs[name] / ours[name]:.2f}")
        if has_memory:
            cells.append(f"{ours['megabytes']:,.0f} / {theirs['megabytes']:,.0f}")
        rows.append([cell.replace("nan", "") for cell in cells])
    return _table(["`selective_scan`", *headings, *[f"MB, gpuscan / {peer}"] * has_memory], rows)


def _cpu_row(case: dict) -> list[str]:
    shares, ratios = [], []
    for times in case["seconds"].values():
        ratio = times["gpuscan"] / times.get("torch", math.nan)
        shares.append(f"{times['copy'] / times['gpuscan']:.2f}")
        ratios.append(_bold_if(round(ratio, 2) > 1, f"{ratio:.2f}") * ("torch" in times))
    return [case["name"], *shares, *ratios]


def _cpu(results: dict) -> str:
    counts = list(results["large"][0]["seconds"])
    headings = ["Case", *[f"{kind}, {n}" for kind in ("Share", "Ratio") for n in counts]]
    small = [
        _ratio_row(f"`{name}`", 1e6 * times["gpuscan"], 1e6 * times["torch"])
        for name, times in results["small"].items()
    ]
    tables = [_table(headings, map(_cpu_row, results["large"]))]
    tables.append(_table(["1,024 elements, µs", "gpuscan", "torch", "Ratio"], small))
    first = f"A first call on an empty cache: {results['first_call']:.1f} s.\n"
    return "\n".join([results["machine"] + "\n", *tables, first])


def markdown(results: dict) -> str:
    parts = [results["machine"] + "\n"] if "machine" in results else []
    parts += [_cases(results[part], peers) for part, peers in TABLES.items() if part in results]
    if sweeps := {part: cases for part, cases in results.items() if part.startswith("sweep")}:
        parts.append(_sweeps(sweeps))
    if "segments" in results:
        parts.append(_segments(results["segments"]))
    if "gradients" in results:
        parts.append(_gradients(results["gradients"]))
    for part, peer in (("selective", "Mamba"), ("CPU selective", "torch loop")):
        if part in results:
            parts.append(_selective(results[part], peer))
    if "delta rule" in results:
        times = [f"{results['delta rule'][name]:,.0f} µs {name}" for name in PASSES]
        parts.append(f"The gated delta rule of {DELTA_RULE_SHAPE}: {', '.join(times)}.\n")
    if "calls" in results:
        rows = [_ratio_row(r["name"], r["gpuscan"], r["torch"]) for r in results["calls"]]
        parts.append(_table(["Wall time, µs", "gpuscan", "torch", "Ratio"], rows))
        rows = [
            [f"`{r['name']}`", f"{r['ranked']:.1f}", f"{r['kernel']:.1f}"]
            for r in results["contest"]
        ]
        parts.append(_table(["GPU MODE entry, µs", "As ranked", "Kernel alone"], rows))
    if "loaded" in results:
        headings = ["Kernels", "After 1, µs", "After 500, µs", "Ratio", "MB a kernel"]
        formats = {"first": ".1f", "last": ".1f", "ratio": ".2f", "megabytes": ".2f"}
        rows = [
            [name, *[format(row[key], spec) for key, spec in formats.items()]]
            for name, row in results["loaded"].items()
        ]
        parts.append(_table(headings, rows))
    if "stalls" in results:
        headings = ["Changing shapes", "Stalls", "Stalled", "Kernels", "GPU time once settled"]
        rows = [
            [
                name,
                str(r["stalls"]),
                f"{r['stalled_seconds']:.1f} s",
                str(r["kernels"]),
                f"{r['settled']:,.0f} µs",
            ]
            for name, r in results["stalls"].items()
        ]
        parts.append(_table(headings, rows))
    if "warm" in results:
        parts.append(
            "`gpuscan warm`: {kernels} entries in {seconds:.0f} s on {cores} cores.\n".format(
                **results["warm"]
            )
        )
    if "loader" in results:
        rows = [
            [f"`{name}`", f"{times['cold']:.1f} s", f"{1000 * times['warm']:.0f} ms"]
            for name, times in results["loader"].items()
        ]
        parts.append(_table(["First call in a process", "Empty cache", "Warm cache"], rows))
    for name, seconds in results.get("loop builds", {}).items():
        parts.append(f"A loop's first call on an empty cache, {name}: {seconds:.1f} s.\n")
    if "cpu" in results:
        parts.append(_cpu(results["cpu"]))
    return "\n".join(parts)


def plot(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    cases = results["cases"][::-1]
    figure = Figure(figsize=(9, 1.2 + 0.24 * len(cases)), layout="constrained")
    axes = figure.subplots()
    names, shares = [case["name"] for case in cases], [case["share"] for case in cases]
    axes.barh(names, shares, color="#9ecae1", label="gpuscan")
    for peer, marker, colour in zip(PEERS, "osD", ("#d95f02", "#7570b3", "#1b7837")):
        timed = [(row, case["microseconds"]) for row, case in enumerate(cases)]
        points = [(times["copy"] / times[peer], row) for row, times in timed if peer in times]
        if points:
            axes.scatter(*zip(*points), marker=marker, color=colour, s=18, label=peer, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="share of copy speed", ylim=(-1, len(cases)))
    axes.tick_params(labelsize=8)
    figure.suptitle(results["machine"], fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
