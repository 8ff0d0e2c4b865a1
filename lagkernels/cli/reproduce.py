"""`lagkernels reproduce`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from lagkernels.cli import options
from lagkernels.utils.seeds import list_seeds


def reproduce(
    recipes: Annotated[
        list[Path],
        Argument(help="Recipe files or directories, such as the source's models/recipes."),
    ],
    data_directory: Annotated[
        Path | None,
        Option(
            "--data",
            help="The directory of data files, such as ETTh1.csv. Without it, nothing runs.",
        ),
    ] = None,
    results_path: Annotated[
        Path, Option("--results", help="Finished cells are added here, and not run again.")
    ] = Path("results.jsonl"),
    models: Annotated[
        list[str] | None, Option("--model", help="Only this model. May be repeated.")
    ] = None,
    data_sets: Annotated[
        list[str] | None, Option("--on", help="Only this data set. May be repeated.")
    ] = None,
    horizons: Annotated[
        list[int] | None, Option("--horizon", help="Only this horizon. May be repeated.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Run cells again although they have a result.")
    ] = False,
    assignments: options.Assignments = None,
    seed: options.Seed = 0,
    seed_count: options.SeedCount = 1,
    device: options.Device = None,
) -> None:
    """Run the papers' recipes, and print a Markdown table of measured and published scores."""
    from lagkernels import reproduction

    # A shell does not expand the ~ in `--data=~/data`.
    data_directory = data_directory and data_directory.expanduser()
    results_path = results_path.expanduser()
    seeds = list_seeds(seed, seed_count)
    cells = reproduction.read_recipes(recipes)
    for field, requested_names in ("model", models), ("data", data_sets), ("horizon", horizons):
        available_names = dict.fromkeys(str(getattr(cell, field)).lower() for cell in cells)
        selected_names = [str(name).lower() for name in requested_names or available_names]
        for name in selected_names:
            if name not in available_names:
                raise ValueError(
                    f"the recipes have no {field} {name}; they have {', '.join(available_names)}"
                )
        cells = [cell for cell in cells if str(getattr(cell, field)).lower() in selected_names]
    overrides = options.merge_settings(None, assignments)
    cells = [cell._replace(settings=cell.settings | overrides) for cell in cells]

    store, failed_cells = reproduction.ResultStore(results_path), []
    if data_directory is not None:
        failed_cells = reproduction.run_cells(
            cells, data_directory, store, seeds, device=device, progress=True, force=force
        )
    elif force:
        raise ValueError("--force runs the cells again, so it needs --data DIRECTORY")
    elif not results_path.exists():
        raise ValueError(f"{results_path} does not exist; give --data DIRECTORY to run the recipes")
    typer.echo(reproduction.format_markdown_table(cells, store, seeds), nl=False)
    if assignments:
        typer.echo(f"\nRecipe settings overridden: {', '.join(assignments)}.")
    if failed_cells:
        raise RuntimeError(f"no result for {', '.join(map(str, failed_cells))}")
