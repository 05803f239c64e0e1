"""Makes a run that was saved between two epochs go on with a whole epoch."""

from typing import Any


def close_finished_epoch(checkpoint: dict[str, Any]) -> None:
    """Under `max_steps`, Lightning would count the last epoch's batches against the next one."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if epochs["current"]["ready"] > epochs["current"]["processed"]:
        return
    for counts in (epochs["total"], epochs["current"]):
        counts["completed"] = counts["processed"]
    batches["current"] = dict.fromkeys(batches["current"], 0)
    batches["is_last_batch"] = False
