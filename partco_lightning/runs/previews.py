"""The two steps of a run that can be looked at alone: its part maps, and its count of classes."""

import json
from pathlib import Path

from partco_lightning.data.png_maps import png_names, write_png_maps
from partco_lightning.files import write_whole
from partco_lightning.methods.host import Host
from partco_lightning.parts.options import Options
from partco_lightning.report import plots, sheets
from partco_lightning.runtime import say

_ESTIMATE_FORMAT = 1


def write_parts(host: Host, options: Options, folder: Path, as_pngs: bool) -> None:
    data = host.data
    table = data.table()
    names = png_names(data.dataset, table, options.order) if as_pngs else None
    parts = data.build_parts(options.request_maps(host.backbone))
    write_whole(folder / "parts.png", sheets.part_sheet(table, parts, options.order))
    if names is not None:
        maps = parts.maps[:, int(options.order == "second")]
        write_png_maps(folder / "partco_labels", names, maps)
        say(f"The PNG maps of the {options.order} order are in {folder / 'partco_labels'}.")
    foreground = (parts.maps[:, 0] > 0).float().mean()
    say(
        f"Found {parts.num_parts[0]} parts and {parts.num_parts[1]} sub-parts, on "
        f"{foreground:.0%} of the patches. Look at {folder / 'parts.png'}."
    )


def write_estimate(host: Host, folder: Path) -> None:
    host.choose_zoom()
    estimate = host.estimate(host.settings.estimator)
    content = {**vars(estimate), "plausible": estimate.plausible, "format": _ESTIMATE_FORMAT}
    write_whole(folder / "k.json", json.dumps(content, indent=2) + "\n")
    write_whole(folder / "k.png", plots.count_scores(estimate))
    say(f"{estimate.summary} The scores are in {folder / 'k.png'}.")
