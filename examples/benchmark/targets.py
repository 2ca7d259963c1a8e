"""The figures that miss their targets. A case's own target stands where it is defined."""

from collections.abc import Iterator

from report import MOST_PEER_RATIO, PEERS, TABLES, sweep_figures
from selective import MOST_MEMORY_RATIO, PASSES

SWEEP = {"median": 0.92, "tenth percentile": 0.70, "worst": 0.50}
SWEEP_ON_AN_H200 = {"median": 0.87, "tenth percentile": 0.60}
SHARE_WITH_AN_OPTION = 0.8  # of a gradient's plain share
MOST_CONTEST_RATIO = 1.03  # to the kernel's time
MOST_CPU_RATIO, MOST_SMALL_CPU_RATIO = 1.1, 1.5  # to torch's time
MOST_STALLS, MOST_KERNELS = 2, 6
MOST_RATIO_AFTER_500_KERNELS, MOST_MEGABYTES_A_KERNEL = 1.03, 0.15
MOST_SECONDS = {"cold": 3, "warm": 0.1, "gpuscan warm": 60, "forward": 4, "forward and backward": 8}

Figures = Iterator[tuple[str, float, float | None]]  # name, figure and target


def _floors(results: dict) -> Figures:
    for case in (case for part in (*TABLES, "segments") for case in results.get(part, ())):
        yield case["name"], case["share"], case["target"]
    shares = {case["name"]: case["share"] for case in results.get("gradients", ())}
    for case in results.get("gradients", ()):
        relative = SHARE_WITH_AN_OPTION * shares[case["name"].partition(",")[0]]
        yield f"gradient of {case['name']}", case["share"], case["target"] or relative
    for part in (part for part in results if part.startswith("sweep")):
        wanted = SWEEP_ON_AN_H200 if "H200" in results["machine"] else SWEEP
        for (name, target), share in zip(wanted.items(), sweep_figures(results[part])):
            yield f"{part}, {name}", share, target
    for case in (*results.get("selective", ()), *results.get("CPU selective", ())):
        for name in PASSES if case["peer"] else ():
            ratio = case["peer"][name] / case["gpuscan"][name]
            yield f"selective_scan {case['name']}, {name}", ratio, case["target"]
    for case in results.get("cpu", {}).get("large", ()):
        for threads, times in case["seconds"].items():
            share = times["copy"] / times["gpuscan"]
            yield f"{case['name']}, {threads} threads", share, case["target"]


def _ceilings(results: dict) -> Figures:
    for part, cases in results.items():
        is_large = part.split()[0] in ("cases", "sums", "corners", "sweep")
        for case in cases if is_large or part in ("rows", "segments") else ():
            times = case["microseconds"]
            if peers := [times[peer] for peer in PEERS if peer in times]:
                most = MOST_PEER_RATIO if is_large else case["most_ratio"]
                yield f"{case['name']}, over its peer", times["gpuscan"] / min(peers), most
    for row in results.get("calls", ()):
        yield f"small call, {row['name']}", row["gpuscan"] / row["torch"], row["target"]
    for row in results.get("contest", ()):
        yield row["name"], row["ranked"] / row["kernel"], MOST_CONTEST_RATIO
    for name, row in results.get("loaded", {}).items():
        if row["kind"] != "static":
            yield f"{name}, torch's call after 500", row["ratio"], MOST_RATIO_AFTER_500_KERNELS
            yield f"{name}, MB a kernel", row["megabytes"], MOST_MEGABYTES_A_KERNEL
    for name, row in results.get("stalls", {}).items():
        if "no background" not in name:
            yield f"stalls of {name}", row["stalls"], MOST_STALLS
            yield f"kernels of {name}", row["kernels"], MOST_KERNELS
    for cache, seconds in results.get("loader", {}).get("gpuscan.cumsum", {}).items():
        yield f"first call, {cache}", seconds, MOST_SECONDS[cache]
    for name, seconds in results.get("loop builds", {}).items():
        yield f"a loop's first call, {name}", seconds, MOST_SECONDS[name]
    for row in (*results.get("loops", ()), *results.get("CPU loops", ())):
        yield f"{row['name']}, ns a step", row["nanoseconds"], row["most_nanoseconds"]
    for case in (case for case in results.get("selective", ()) if case["peer"]):
        ratio = case["gpuscan"]["megabytes"] / case["peer"]["megabytes"]
        yield f"selective_scan {case['name']}, memory", ratio, MOST_MEMORY_RATIO
    if "warm" in results:
        yield "gpuscan warm", results["warm"]["seconds"], MOST_SECONDS["gpuscan warm"]
    cpu = results.get("cpu", {"large": [], "small": {}})
    for case in cpu["large"]:
        for threads, times in case["seconds"].items():
            ratio = times["gpuscan"] / times.get("torch", float("inf"))
            yield f"{case['name']}, {threads} threads, over torch", ratio, MOST_CPU_RATIO
    for name, times in cpu["small"].items():
        yield f"small CPU {name}", times["gpuscan"] / times["torch"], MOST_SMALL_CPU_RATIO


def missed(results: dict) -> str:
    found = [row for row in _floors(results) if row[2] and round(row[1], 2) < row[2]]
    found += [row for row in _ceilings(results) if row[2] and round(row[1], 2) > row[2]]
    lines = [f"- {name}: {figure:.2f}, for {target:.2f}" for name, figure, target in found]
    return "\n".join(["Missed targets:", *lines]) if lines else "Every target is met."
