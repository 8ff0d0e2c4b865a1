"""Converts pytest-benchmark's JSON to Markdown tables and a chart."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

LAGKERNELS, DENSE = "lagkernels", "nn.Linear"
COPY = "clone"  # computes nothing, so it is a bandwidth reference and not a peer


def read_results(paths):
    """Return the hardware, and {table: {case: {implementation: labels and minimum "ms"}}}."""
    result_files = [json.loads(path.read_text()) for path in paths]
    tables = defaultdict(lambda: defaultdict(dict))
    for benchmark in (entry for file in result_files for entry in file["benchmarks"]):
        entry = benchmark["extra_info"]
        entry["ms"] = benchmark["stats"]["median"] / entry["calls"] * 1e3
        entries, name = tables[entry["table"]][entry["case"]], entry["contender"]
        entries[name] = min(entry, entries.get(name, entry), key=lambda e: e["ms"])
        if "graph_ms" in entry:
            graph_table = tables[f"{entry['table']}, in a CUDA graph"]
            graph_table[entry["case"]][name] = entry | {"ms": entry["graph_ms"]}
    for title, cases in tables.items():
        for case, entries in cases.items():
            if LAGKERNELS not in entries or not entries.keys() - {LAGKERNELS, COPY}:
                raise SystemExit(f"the results lack {LAGKERNELS} or a peer for {case} in {title!r}")
    return result_files[0]["machine_info"]["summary"], tables


def find_fastest_peer(entries):
    """Return the fastest entry, other than the copy and routes such as "lagkernels cuda"."""
    return min(
        (e for name, e in entries.items() if name.split()[0] not in (LAGKERNELS, COPY)),
        key=lambda e: e["ms"],
    )


def format_milliseconds(value):
    return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"


def format_table(cases):
    """Return the Markdown table of `cases`, which is {case: {implementation: entry}}."""
    names = list(dict.fromkeys(name for entries in cases.values() for name in entries))
    header = ["case", *names, "speed-up", "peak MB: ours / fastest peer"]
    rows = [header, ["---"] + ["---:"] * (len(header) - 1)]
    for case, entries in cases.items():
        lagkernels_entry, peer = entries[LAGKERNELS], find_fastest_peer(entries)
        rows.append(
            [
                case,
                *(
                    format_milliseconds(entries[name]["ms"]) if name in entries else "none"
                    for name in names
                ),
                f"**{peer['ms'] / lagkernels_entry['ms']:.2f}×**",
                " / ".join(f"{e['peak_bytes'] / 1e6:.0f}" for e in (lagkernels_entry, peer)),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def save_chart(hardware, tables, path):
    """Save a bar chart of the lag op's speed-ups to `path`."""
    from matplotlib.figure import Figure  # the tables need no matplotlib

    tables = {title: cases for title, cases in tables.items() if title.startswith("Lag op")}
    height = 1.4 + 0.32 * max(map(len, tables.values()))
    figure = Figure(figsize=(10, height), layout="constrained")
    panels = figure.subplots(1, len(tables), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, cases) in zip(panels, tables.items(), strict=True):
        for offset, label, colour, select_peer in (
            (-0.2, f"against {DENSE}", "#9db7d5", lambda entries: entries[DENSE]),
            (0.2, "against the fastest peer", "#1f4e86", find_fastest_peer),
        ):
            ratios = [
                select_peer(entries)["ms"] / entries[LAGKERNELS]["ms"] for entries in cases.values()
            ]
            positions = [index + offset for index in range(len(ratios))]
            widths = [ratio - 1 for ratio in ratios]
            bars = axes.barh(positions, widths, 0.4, left=1, color=colour, label=label)
            axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=2, fontsize=7)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.use_sticky_edges = False
        axes.margins(0.12, 0.01)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(cases)), list(cases))
        axes.set_title(title)
    panels[0].invert_yaxis()
    panels[0].set_ylabel("rows × maps × lookback → horizon")
    panels[-1].legend(loc="lower right")
    figure.suptitle(f"Speed-up on {hardware}")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="files of pytest's --benchmark-json")
    parser.add_argument("--chart", type=Path, help="the output path of the lag op's chart")
    arguments = parser.parse_args()
    hardware, tables = read_results(arguments.results)
    print(f"{hardware}. Times are in ms; the speed-up is against the fastest peer.")
    for title, cases in tables.items():
        print(f"\n### {title}\n\n{format_table(cases)}")
    if arguments.chart:
        save_chart(hardware, tables, arguments.chart)


if __name__ == "__main__":
    main()
