"""The reproduce command: plan every table, then prepare, search, run and write each."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from weakshot.core.errors import UsageError
from weakshot.core.progress import Event
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Store
from weakshot.distributed.workers.base import IN_PROCESS, LOGS
from weakshot.distributed.workers.launch import open_workers
from weakshot.jobs.config import Config
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.logs import logging_to_folder
from weakshot.jobs.output.targets import check_target, check_unclaimed, exclusively
from weakshot.jobs.pipeline import RunContext
from weakshot.jobs.reproduce.datasets import Library
from weakshot.jobs.reproduce.estimate import estimate
from weakshot.jobs.reproduce.plan import Request, Run, Table, plan_table
from weakshot.jobs.reproduce.prepare import Prepared, preparation_key, prepare
from weakshot.jobs.reproduce.recipe import Recipe
from weakshot.jobs.reproduce.results import Results, figure_name
from weakshot.jobs.reproduce.trial import RunExecutor, RunTask
from weakshot.jobs.reproduce.writing import write_plot, write_tables
from weakshot.jobs.run.plan import fit_to_host


def reproduce(
    recipes: Mapping[str, Recipe],
    request: Request,
    workers: int | None,
    address: str | None,
    display: Display,
    echo: Callable[[str], object],
    *,
    dry_run: bool = False,
) -> bool:
    """Make each recipe's table in its own folder, and return whether no run failed.

    Args:
        recipes: By the name of each one's folder.
        request: The data, the output folders and the changes to the papers' setup.
        workers: The number of runs at a time. By default, one per GPU.
        address: A Ray cluster to run on.
        display: Gets the progress and the notes.
        echo: Gets each finished table, or the estimate.
        dry_run: Only estimate the time and disk.
    """
    library = Library(request.data)
    tables = [plan_table(name, recipe, request, library) for name, recipe in recipes.items()]
    if not any(table.runs for table in tables):
        reasons = {cell.obstacle: None for table in tables for cell in table.cells.values()}
        raise UsageError(
            "\n".join(library.missing) or f"No cell can run: {'; '.join(filter(None, reasons))}."
        )
    for problem in library.missing:
        display.say(f"Note: {problem}")
    roles = _roles([run for table in tables for run in table.runs])
    for flag, target in (("--out", request.out), ("--store", request.store)):
        check_target(flag, target, library.folders)
    for table in tables:
        names = ("table.md", "table.csv", "plot.svg")
        check_unclaimed(request.out / table.name, "results.json", names, "table")
    library.show(display, {run.dataset: run.roles for table in tables for run in table.runs})
    host = fit_to_host(Config(workers=workers, address=address))[0]
    assert host.workers is not None
    if dry_run:
        echo(estimate(tables, library, host.workers, address))
        return True
    preparations: dict[str, Prepared] = {}
    whole = True
    pool = open_workers(host.workers, address, logs=request.out / LOGS)
    with closing(pool):
        context = RunContext(Store(request.store), pool, display)
        for table in tables:
            with exclusively(folder := request.out / table.name), logging_to_folder(folder):
                results = Results(folder)
                results.save()  # It marks the folder as ours.
                for run in table.runs:
                    if (key := preparation_key(run)) not in preparations:
                        preparations[key] = prepare(
                            context, run, roles[key], library[run.dataset], address
                        )
                _Runner(table, request, library, results, context, preparations).run_all()
                write_plot(table, results)
                echo(write_tables(table, request, library, results))
                echo(f"Written to {folder}\n")
            whole &= not any("failed" in results[run] for run in table.runs)
    return whole


def _roles(runs: Sequence[Run]) -> dict[str, set[str]]:
    roles: dict[str, set[str]] = {}
    for run in runs:
        roles.setdefault(preparation_key(run), set()).update(run.roles)
    return roles


class _Runner:
    """Runs one table's searches and then its cells, rewriting the table after each result.

    Every chosen run is made again. The store spares it the stages that it has finished.
    """

    def __init__(
        self,
        table: Table,
        request: Request,
        library: Library,
        results: Results,
        context: RunContext,
        preparations: Mapping[str, Prepared],
    ) -> None:
        self._table, self._results, self._context = table, results, context
        self._write = lambda: write_tables(table, request, library, results)
        used = {key: preparations[key] for key in map(preparation_key, table.runs)}
        self._executor = RunExecutor(used, aloud=context.workers is IN_PROCESS)
        self._titles: dict[str, str] = {}
        self._figures: dict[str, tuple[str, list[str], Location]] = {}
        for (row, column), cell in table.cells.items():
            for run in cell.runs:
                self._titles.setdefault(run.key, f"{row} | {column} | trial {run.config.seed + 1}")
            if (kind := table.recipe.figure) and cell.runs:
                file = results.folder / figure_name(table, row, column)
                self._figures.setdefault(cell.runs[0].key, (kind, table.recipe.show, file))

    def run_all(self) -> None:
        self._write()
        runs, tried = self._table.runs, {}
        for search in (run.search for run in runs if run.search):
            for point, run in zip(search.points, search.runs, strict=True):
                tried[run.key] = RunTask(run.key, run)
                values = " ".join(f"{name}={value}" for name, value in point.items())
                self._titles[run.key] = f"validate {values} | {run.data.shots or 'all'} shots"
        self._spread([*tried.values()], {})
        chosen, ready = {}, []
        for run in runs:
            if run.search is None:
                ready.append(run)
            elif best := self._results.best(run.search):
                chosen[run.key] = best
                ready.append(run)
            else:
                why = self._results[run.search.runs[0]]["failed"]
                self._results.add(run.key, {"failed": f"No validation run finished. {why}"})
        tasks = [
            RunTask(run.key, run.at(chosen.get(run.key, {})), self._figures.get(run.key))
            for run in ready
        ]
        self._spread(tasks, chosen)

    def _spread(self, tasks: list[RunTask], chosen: Mapping[str, Mapping[str, float]]) -> None:
        done = 0

        def listen(event: Event) -> None:
            nonlocal done
            if event.note:
                (key, result), done = json.loads(event.note), done + 1
                self._results.add(key, result | ({"chosen": chosen[key]} if key in chosen else {}))
                top1 = result.get("metrics", {}).get("top1")
                outcome = result.get("failed") or ("done" if top1 is None else f"top-1 {top1:.1f}")
                self._context.display.say(
                    f"run {done}/{len(tasks)}: {self._titles[key]}: {outcome}"
                )
                self._write()

        self._context.workers.map(self._executor, tasks, listen)
