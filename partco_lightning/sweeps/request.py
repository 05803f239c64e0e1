"""From a sweep's file and the arguments of the command, or of `sweep`, to one plan."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from partco_lightning.sweeps.plan import Flags, Plan, Row, as_rates, as_seeds, require_among, words
from partco_lightning.sweeps.sweep_file import read_sweep

EVERY_ROW: Any = None


def make_plan(
    config: str | Path | None,
    rows: Mapping[str, Flags],
    flags: Flags,
    *,
    seeds: Iterable[int] | None,
    controls: Mapping[Any, str],
    rates: Mapping[Any, Iterable[Any]],
    starts: Mapping[str, str],
    datasets: Mapping[str, Flags],
    roots: Mapping[str, str | Path],
    only: Collection[str],
) -> Plan:
    """The arguments add to the file, or win over it. `EVERY_ROW` may key a control or rates."""
    plan = Plan() if config is None else read_sweep(config)
    plan.flags += words(flags)
    if seeds is not None:
        plan.seeds = as_seeds(seeds)
    for name, own in rows.items():
        plan.rows[str(name)] = Row(words(own))
    for name, own in datasets.items():
        plan.datasets[str(name)] = words(own)
    for name, root in roots.items():
        require_among("dataset", name, plan.datasets)
        plan.datasets[name] += ["--data.root", str(root)]
    for row, start in _by_row(plan, starts):
        row.starts_from = start
    if EVERY_ROW in controls:
        plan.control = controls[EVERY_ROW]
    for row, control in _by_row(plan, controls):
        row.control = control
    if EVERY_ROW in rates:
        plan.rates = as_rates(rates[EVERY_ROW])
    for row, listed in _by_row(plan, rates):
        row.rates = as_rates(listed)
    plan.apply_defaults()
    plan.check()
    plan.keep_only(only)
    return plan


def _by_row(plan: Plan, values: Mapping[Any, Any]) -> list[tuple[Row, Any]]:
    names = [name for name in values if name is not EVERY_ROW]
    for name in names:
        require_among("row", name, plan.rows)
    return [(plan.rows[name], values[name]) for name in names]
