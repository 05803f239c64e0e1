"""The pictures that a run has the facts for."""

from partco_lightning.data.images import CENTRE
from partco_lightning.data.sources.load import Split
from partco_lightning.methods.host import Host
from partco_lightning.report import plots, sheets
from partco_lightning.report.results import Results
from partco_lightning.runtime import evaluating

CAPTIONS = {
    "parts": "Object parts. One colour is one part, and the background is dark.",
    "attention": "Where the model looks: the class token's attention in the last block.",
    "losses": "Training losses.",
    "accuracy": "Accuracy during training. The result is the last epoch's, not the best.",
    "errors": "Errors within and between known (Old) and new classes.",
    "class_sizes": "Sizes of the classes found, against the true ones.",
    "k": "The score of each number of classes that was tried.",
}


def diagnose(results: Results, host: Host, split: Split) -> dict[str, bytes]:
    """PNG files by the names in `CAPTIONS`. It makes no collective call."""
    table, history, parts = results.table, results.history, host.data.parts
    pictures = {}
    if parts is not None and split == "train":
        pictures["parts"] = sheets.part_sheet(table, parts, "first", count=8)
    feed, rows = host.data.feed(split), sheets.examples(table, 8)
    pixels = feed.pixels.read(rows, [CENTRE] * len(rows))[0].to(host.device)
    with evaluating(host), feed.machine.autocast():
        attention = host.backbone.attention(host.prompted(pixels))
    pictures["attention"] = sheets.attention_sheet(table, rows, attention)
    names: list[str] = [name for name in ("loss", "part_loss") if name in history]
    if names:
        pictures["losses"] = plots.curves(history, names, "Loss")
    if names := [name for name in ("all", "old", "new") if len(history.get(name, ())) > 1]:
        pictures["accuracy"] = plots.curves(history, names, "Accuracy, %")
    clusters, classes = results.scored
    if len(classes):
        pictures["errors"] = plots.errors(clusters, classes, len(table.known))
        pictures["class_sizes"] = plots.class_sizes(clusters, classes, len(table.known))
    if host.count_estimate is not None:
        pictures["k"] = plots.count_scores(host.count_estimate)
    return pictures
