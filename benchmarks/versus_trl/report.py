"""The results as text and as a plot."""

from statistics import median

import matplotlib
from matplotlib.figure import Figure
from work import Result

type Table = dict[str, list[Result]]  # each contender's rounds; speeds are relative to the first contender
OTHER_CHECKOUT = "ours at "  # the start of such a contender's name


def speeds(table: Table, name: str) -> list[float]:
    return [
        first.seconds / result.seconds for first, result in zip(next(iter(table.values())), table[name], strict=True)
    ]


def show(title: str, table: Table) -> None:
    print(f"{title}: medians, with the least and most of the rounds")
    # A round's limit is the best rate that any contender has seen in it.
    limits = [max(result.square_product_rate for result in results) for results in zip(*table.values(), strict=True)]
    if any(limits):
        print(f"  The limit is {_spread([limit / 1e9 for limit in limits])} GFLOP/s.")
    for name, results in table.items():
        seconds = [result.seconds for result in results]
        peak = median(result.peak_mib for result in results)
        timed = zip(results, limits, strict=True)
        shares = [100 * result.flops / result.seconds / limit for result, limit in timed if result.flops]
        line = f"  {name:30}{_spread(seconds):>24} s{_spread(speeds(table, name)):>22} times{peak:8,.0f} MiB"
        print(line + (f"{_spread(shares):>25} % of the limit" if shares else ""))
    for name in table:
        if name.startswith(OTHER_CHECKOUT):
            ratios = [ours / other for ours, other in zip(speeds(table, "ours"), speeds(table, name), strict=True)]
            print(f"  ours is {_spread(ratios)} times as fast as {name}")
    for round_results in zip(*table.values(), strict=True):
        if round_results[0].loss is not None:
            losses, norms = (
                [result.loss or 0 for result in round_results],
                [result.grad_norm or 0 for result in round_results],
            )
            print(f"  loss {min(losses):.6f} to {max(losses):.6f}; gradient norm {min(norms):.5f} to {max(norms):.5f}")
    print(flush=True)


def _spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def plot(tables: dict[str, Table], path: str) -> None:
    sizes = [len(table) for table in tables.values()]
    figure = Figure(figsize=(8, 0.27 * sum(sizes) + 0.45 * len(sizes) + 0.5), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, sharex=True, height_ratios=sizes)[:, 0]
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        for row, name in enumerate(table):
            ratios = speeds(table, name)
            axes.barh(row, median(ratios), color="tab:blue" if name.startswith("ours") else "silver")
            axes.plot([min(ratios), max(ratios)], [row, row], color="black", linewidth=1)
        axes.set_yticks(range(len(table)), list(table))
        axes.set_title(title, loc="left", fontsize=10)
        axes.invert_yaxis()
    panels[-1].set_xlabel("Speed over TRL's fastest setting: median and range of the rounds")
    # A round's limit is the best rate that any contender has seen in it.
    limits = [max(result.square_product_rate for result in results) for results in zip(*table.values(), strict=True)]
    if any(limits):
        print(f"  The limit is {_spread([limit / 1e9 for limit in limits])} GFLOP/s.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None}, facecolor="white")
