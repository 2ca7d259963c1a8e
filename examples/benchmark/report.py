"""The results as Markdown and as a plot."""

import itertools
import math
import statistics
from pathlib import Path

PEERS = ("torch", "compiled", "CUB")
TABLES = {"cases": PEERS, "sums": ("torch", "CUB", "two kernels"), "corners": ("torch",)}
TABLES |= {"operators": (), "models": ("torch",)}
SWEEP_TARGETS = (0.92, 0.70, 0.50)
MOST_CPU_RATIO = 1.1  # to torch's time
OPTIONS = ("mask", "offsets", "resets")


def _table(headings, rows) -> str:
    lines = [headings, ["---"] + ["--:"] * (len(headings) - 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _bold_if(is_bold: bool, cell: str) -> str:
    return f"**{cell}**" if is_bold else cell


def _with_target(figure: float, target: float | None) -> str:
    return "" if target is None else f"{target:.2f}" + " **missed**" * (figure < target)


def _row(case: dict, peers: tuple[str, ...] = PEERS) -> list[str]:
    times = case["microseconds"]
    cells = [
        "" if time is None else f"{time:,.{int(time < 100)}f}"
        for time in map(times.get, ("copy", "gpuscan", *peers))
    ]
    for column, peer in enumerate(peers, start=2):
        if times.get(peer, times["gpuscan"]) < times["gpuscan"]:
            cells[column] = f"**{cells[column]}**"
    verdict = _with_target(case["share"], case["target"])
    return [case["name"], f"{case['share']:.3f}", verdict, *cells]


def _cases(cases: list[dict], peers: tuple[str, ...]) -> str:
    rows = [["Case", "Share", "Target", "copy", "gpuscan", *peers]]
    rows += [_row(case, peers) for case in cases]
    if not any(case["target"] for case in cases):
        rows = [row[:2] + row[3:] for row in rows]
    return _table(rows[0], rows[1:])


def _is_limited_by_arithmetic(case: dict) -> bool:
    function, dtype, *_ = case["name"].split()
    return function.startswith("log") and dtype != "float32"


def _sweep_row(name: str, cases: list[dict]) -> list[str]:
    shares = [case["share"] for case in cases]
    worst = min(case["share"] for case in cases if not _is_limited_by_arithmetic(case))
    figures = statistics.median(shares), statistics.quantiles(shares, n=10)[0], worst
    cells = [_bold_if(round(x, 2) < aim, f"{x:.2f}") for x, aim in zip(figures, SWEEP_TARGETS)]
    timed = [case["microseconds"] for case in cases if "torch" in case["microseconds"]]
    losses = sum(times["gpuscan"] > 1.05 * times["torch"] for times in timed)
    lost = _bold_if(losses > 0, str(losses))
    return [f"Seed {name.split()[1]}", *cells, f"{min(shares):.2f}", f"{lost} of {len(timed)}"]


def _sweeps(sweeps: dict[str, list[dict]]) -> str:
    headings = ["Share", "Median", "Tenth percentile", "Worst", "Worst with all log-sums"]
    targets = ["Target", *[f"{each:.2f}" for each in SWEEP_TARGETS], "", "0"]
    rows = [_sweep_row(*each) for each in sweeps.items()]
    slowest = sorted(itertools.chain(*sweeps.values()), key=lambda case: case["share"])[:8]
    summary = _table([*headings, "Over 5% slower than torch"], [targets, *rows])
    return f"{summary}\n{_cases(slowest, ('torch',))}"


def _ratio_row(name: str, ours: float, other: float, target: float | None) -> list[str]:
    verdict = f"{target}" + " **missed**" * (ours / other > target) if target else ""
    return [name, f"{ours:.1f}", f"{other:.1f}", f"{ours / other:.2f}", verdict]


def _gradients(cases: list[dict]) -> str:
    """A row for each plain case. An option's share should be 0.8 of that."""
    by_name, rows = {case["name"]: case for case in cases}, []
    for plain in (case for case in cases if "," not in case["name"]):
        cells = _row(plain)[:6]
        for case in (by_name.get(f"{plain['name']}, {option}") for option in OPTIONS):
            is_missed = case and case["share"] < (case["target"] or 0.8 * plain["share"])
            cells.append(f"{case['share']:.2f}" + " **missed**" * is_missed if case else "")
        rows.append(cells)
    headings = ["Forward and backward", "Share", "Target", "copy", "gpuscan", "torch"]
    return _table([*headings, *[f"`{each}`" for each in OPTIONS]], rows)


def _cpu_row(case: dict) -> list[str]:
    shares, ratios = [], []
    for times in case["seconds"].values():
        share, ratio = (
            times["copy"] / times["gpuscan"],
            times["gpuscan"] / times.get("torch", math.nan),
        )
        shares.append(_bold_if(round(share, 2) < (case["target"] or 0), f"{share:.2f}"))
        ratios.append(
            _bold_if(round(ratio, 2) > MOST_CPU_RATIO, f"{ratio:.2f}") * ("torch" in times)
        )
    return [case["name"], _with_target(1, case["target"]), *shares, *ratios]


def _cpu(results: dict) -> str:
    counts = list(results["large"][0]["seconds"])
    headings = ["Case", "Target", *[f"{kind}, {n}" for kind in ("Share", "Ratio") for n in counts]]
    small = [
        _ratio_row(f"`{name}`", 1e6 * times["gpuscan"], 1e6 * times["torch"], 1.5)
        for name, times in results["small"].items()
    ]
    tables = [_table(headings, map(_cpu_row, results["large"]))]
    tables.append(_table(["1,024 elements, µs", "gpuscan", "torch", "Ratio", "Target"], small))
    first = f"A first call on an empty cache: {results['first_call']:.1f} s.\n"
    return "\n".join([results["machine"] + "\n", *tables, first])


def markdown(results: dict) -> str:
    parts = [results["machine"] + "\n"] if "machine" in results else []
    parts += [_cases(results[part], peers) for part, peers in TABLES.items() if part in results]
    if sweeps := {part: cases for part, cases in results.items() if part.startswith("sweep")}:
        parts.append(_sweeps(sweeps))
    if "gradients" in results:
        parts.append(_gradients(results["gradients"]))
    if "calls" in results:
        headings = ["Wall time, µs", "gpuscan", "torch", "Ratio", "Target"]
        rows = [
            _ratio_row(r["name"], r["gpuscan"], r["torch"], r["target"]) for r in results["calls"]
        ]
        parts.append(_table(headings, rows))
        headings = ["GPU MODE entry, µs", "As ranked", "Kernel alone", "Ratio", "Target"]
        rows = [
            _ratio_row(f"`{r['name']}`", r["ranked"], r["kernel"], 1.03) for r in results["contest"]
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
