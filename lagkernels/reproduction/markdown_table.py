"""The Markdown table of measured and published scores."""

from collections.abc import Sequence
from statistics import fmean

from lagkernels.reproduction.recipes import Cell
from lagkernels.reproduction.result_store import Record, ResultStore
from lagkernels.utils.formatting import format_count
from lagkernels.utils.seeds import summarize_scores

Row = list[tuple[Cell, list[Record]]]
"""The measured cells of one model and data set, each with one record per seed."""


def format_markdown_table(
    cells: Sequence[Cell], store: ResultStore, seeds: range = range(1)
) -> str:
    """Return a table with a row per model and data set, and notes on its coverage and hardware.

    Args:
        cells: The cells to report. Those with no record are counted, and not shown.
        store: The recorded runs.
        seeds: The seeds to report. With several, a score is their mean ± standard deviation.
    """
    rows: dict[tuple[str, str], Row] = {}
    for cell in sorted(cells, key=lambda cell: cell.label):
        if records := [record for seed in seeds if (record := store.find_record(cell, seed))]:
            rows.setdefault((cell.label, cell.data), []).append((cell, records))
    measured = [entry for row in rows.values() for entry in row]
    coverage = f"Results cover {len(measured)} of the {len(cells)} recipe cells."
    if not measured:
        return f"{coverage}\n"

    horizons = sorted({cell.horizon for cell, _ in measured})
    header = ["model", "data", *map(str, horizons), "mean", "change", "CPU s"]
    lines = [header, ["---"] * 2 + ["---:"] * (len(header) - 2)]
    has_stale_records = False
    for labels, row in rows.items():
        texts = dict.fromkeys(horizons, "")
        for cell, records in row:
            mse = summarize_scores([record["mse"] for record in records])
            texts[cell.horizon] = f"{mse:.3f} / {cell.published:.3f}"
            if len(records) < len(seeds):
                texts[cell.horizon] += f" ({format_count(len(records), 'seed')})"
            if any(store.is_stale(cell, record) for record in records):
                texts[cell.horizon] += " (stale)"
                has_stale_records = True
        lines.append([*labels, *texts.values(), *_format_row_summary(row)])

    machines = dict.fromkeys(
        "{hardware} (CPU threads: {threads}, torch {torch})".format(**record)
        for _, records in measured
        for record in records
    )
    seed_note = f"Seed {seeds[0]}"
    if len(seeds) > 1:
        seed_note = f"Mean ± standard deviation over seeds {seeds[0]} to {seeds[-1]}, time per seed"
    paragraphs = [
        "\n".join(f"| {' | '.join(line)} |" for line in lines),
        "Test MSE at each horizon: measured / published. Mean, change and time cover the cells "
        f"shown.\n{seed_note}, on {' and '.join(machines)}.\n{coverage}",
    ]
    if has_stale_records:
        paragraphs.append(
            "Stale: run with another version, default setting, data file or device type."
        )
    return "\n\n".join(paragraphs) + "\n"


def _format_row_summary(row: Row) -> list[str]:
    """Return the texts of the columns mean, change and CPU s."""
    scores = [[record["mse"] for record in records] for _, records in row]
    if len({tuple(record["seed"] for record in records) for _, records in row}) == 1:
        mse = summarize_scores([fmean(seed_scores) for seed_scores in zip(*scores, strict=True)])
    else:  # The cells have different seeds, so there is no mean per seed to take a deviation of.
        mse = summarize_scores([fmean(map(fmean, scores))])
    published = fmean(cell.published for cell, _ in row)
    seconds = sum(fmean(record["cpu_seconds"] for record in records) for _, records in row)
    return [f"{mse:.3f} / {published:.3f}", f"{mse.mean / published - 1:+.1%}", f"{seconds:,.1f}"]
