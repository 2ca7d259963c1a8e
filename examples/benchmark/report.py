"""The results as Markdown and as a plot."""

import statistics
from pathlib import Path

PEERS = ("torch", "compiled", "CUB")
OPTIONS = ("mask", "offsets", "resets")


def _table(headings, rows) -> str:
    lines = [headings, ["---"] + ["--:"] * (len(headings) - 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _row(case: dict) -> list[str]:
    times, target = case["microseconds"], case["target"]
    cells = [
        "" if time is None else f"{time:,.{int(time < 100)}f}"
        for time in map(times.get, ("copy", "gpuscan", *PEERS))
    ]
    for column, peer in enumerate(PEERS, start=2):
        if times.get(peer, times["gpuscan"]) < times["gpuscan"]:
            cells[column] = f"**{cells[column]}**"
    verdict = "" if target is None else f"{target:.2f}" + " **missed**" * (case["share"] < target)
    return [case["name"], f"{case['share']:.3f}", verdict, *cells]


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


def markdown(results: dict) -> str:
    parts = [results["machine"] + "\n"]
    if "cases" in results:
        headings = ["Case", "Share", "Target", "copy", "gpuscan", *PEERS]
        parts.append(_table(headings, map(_row, results["cases"])))
    if "gradients" in results:
        parts.append(_gradients(results["gradients"]))
    if "operators" in results:
        headings = ["Case", "Share", "Target", "copy", "gpuscan"]
        parts.append(_table(headings, [_row(each)[:5] for each in results["operators"]]))
    if "sweep" in results:
        ranked = sorted(results["sweep"], key=lambda case: case["share"])
        median = statistics.median(case["share"] for case in ranked)
        worst = "; ".join(f"{case['share']:.2f} for {case['name']}" for case in ranked[:3])
        parts.append(f"{len(ranked)} random shapes: median share {median:.2f}. Worst: {worst}.\n")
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
