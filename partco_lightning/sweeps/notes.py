"""What a reader of a sweep's table must know beside its numbers."""

from collections import defaultdict

from partco_lightning.sweeps.grid import Grid
from partco_lightning.sweeps.plan import Line


def failures(grid: Grid) -> list[str]:
    return [f"{run.name} failed: {run.failure}" for run in grid.failed]


def doubts(grid: Grid) -> list[str]:
    """Reasons why the rows may not be comparable."""
    return [*_number_formats(grid), *_other_images(grid)]


def warnings_of_runs(grid: Grid) -> list[str]:
    """One note for each kind of warning, which the words before its colon tell."""
    by_kind: dict[str, dict[str, str]] = defaultdict(dict)
    for made in grid.lines.values():
        for run in made.runs.values():
            for warning in run.result.metrics.get("warnings", []) if run.result else ():
                by_kind[warning.partition(":")[0]][run.name] = warning
    told = []
    for warning_of in by_kind.values():
        (first, warning), *others = warning_of.items()
        likewise = f" Likewise: {'; '.join(name for name, _ in others)}." if others else ""
        told.append(f"{first}: {warning}{likewise}")
    return told


def choices(grid: Grid) -> list[str]:
    told = []
    for line, made in grid.lines.items():
        if made.rate is not None:
            scores = [
                f"{trial.result.metrics['all']:.1f} at {trial.rate}"
                if trial.result
                else f"diverged at {trial.rate}"
                for trial in made.trials
            ]
            told.append(f"{line}: All on held-out labels was {', '.join(scores)}.")
    return told


def _number_formats(grid: Grid) -> list[str]:
    examples: dict[str, str] = {}
    for made in grid.lines.values():
        for run in made.runs.values():
            if run.result is not None:
                examples.setdefault(run.result.precision, run.name)
    if len(examples) < 2:
        return []
    listed = " and ".join(f"{precision} ({name})" for precision, name in examples.items())
    return [
        f"The runs differ in number format, which alone can move a score: {listed}. To compare "
        "them, give all the same --trainer.precision."
    ]


def _other_images(grid: Grid) -> list[str]:
    def splits(line: Line) -> set[str]:
        return {run.row.split for run in grid.lines[line].runs.values()}

    told = []
    for line in grid.lines:
        control = grid.plan.rows[line.row].control
        if control is not None and len(splits(line) | splits(Line(line.dataset, control))) > 1:
            told.append(f"{line} has other images or labels than its control, {control}.")
    return told
