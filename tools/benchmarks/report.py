"""Turns results into the table and the chart of docs/benchmarks.md."""

import json
import math
import statistics
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
START, END = "<!-- results -->", "<!-- end of results -->"


def _by_group(results):
    groups = {}
    for result in results:
        if "group" in result:
            groups.setdefault((result["group"], result["threads"]), []).append(
                (result["theirs"] / result["ours"], result)
            )
    order = [group for group, _ in groups]
    return dict(sorted(groups.items(), key=lambda item: (order.index(item[0][0]), item[0][1])))


def _real_alone(results):
    """Return the kNN and radius cases on real data again, by themselves. Large synthetic sets flatter the mean."""
    real = [result for result in results if result.get("case", "").startswith("real ")]
    return [
        result | {"group": f"{result['group']}, real data alone"}
        for result in real
        if result["group"].startswith(("kNN", "radius"))
    ]


def _times(ratio):
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}x"


def _three_digits(value):
    return f"{value:,.{max(2 - int(math.log10(abs(value) or 1)), 0)}f}"


def summarise(results):
    """Return a Markdown table with each group's mean, and its worst case by name."""
    lines = ["| what | threads | cases | geometric mean | worst | worst case, and its fastest peer |", "|---" * 6 + "|"]
    for (group, threads), cases in _by_group(_real_alone(results) + results).items():
        mean = statistics.geometric_mean(ratio for ratio, _ in cases)
        ratio, worst = min(cases, key=lambda case: case[0])
        cells = [group, threads, len(cases), _times(mean), _times(ratio), f"{worst['case']} ({worst['peer']})"]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def draw_chart(results, path):
    from matplotlib.figure import Figure

    groups = _by_group(results)
    rows = list(dict.fromkeys(group for group, _ in groups))
    figure = Figure(figsize=(8, 0.27 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for (group, threads), cases in groups.items():
        ratios, height = [ratio for ratio, _ in cases], rows.index(group) + (0.15 if threads > 1 else -0.15)
        label = "one thread" if threads == 1 else "two threads"
        axes.plot(ratios, [height] * len(ratios), "o", ms=4, alpha=0.6, color=f"C{int(threads > 1)}", label=label)
    axes.axvline(1, color="black", linewidth=1)
    ticks = [0.1, 0.3, 1, 3, 10, 30, 100, 1000, 10_000]
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5), xlabel="speed against the peer; each dot is a case")
    low, high = axes.get_xlim()
    axes.set_xticks(shown := [tick for tick in ticks if low <= tick <= high], [f"{tick:g}x" for tick in shown])
    axes.set_yticks(range(len(rows)), rows)
    axes.grid(alpha=0.3)
    handles, labels = axes.get_legend_handles_labels()
    axes.legend(dict(zip(labels, handles, strict=True)).values(), dict.fromkeys(labels), loc="upper right")
    figure.savefig(path, dpi=90)


def write_page(saved):
    results = [json.loads(line) for line in saved]
    draw_chart(results, DOCS / "images/benchmarks.png")
    losses = [
        f"- {_times(ratio)}: {group}, {case['case']}, {threads} thread{'s' * (threads > 1)}, against {case['peer']}"
        for (group, threads), cases in _by_group(results).items()
        for ratio, case in cases
        if ratio < 1
    ]
    figures = [
        f"| {result['figure']} | {_three_digits(result['value'])} {result['unit']} |"
        for result in results
        if "figure" in result
    ]
    blocks = [
        summarise(results),
        "Every case that kdstore loses:",
        "\n".join(losses),
        "Sizes, memory and absolute times:",
    ]
    body = "\n\n".join([START, *blocks, "\n".join(["| what | measured |", "|---|---|", *figures]), END])
    page = (DOCS / "benchmarks.md").read_text()
    (DOCS / "benchmarks.md").write_text(page[: page.index(START)] + body + page[page.index(END) + len(END) :])
