"""The checks in their order, each with its remedy."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from partco_lightning.doctor import centres, machine
from partco_lightning.doctor.agreement import Reference
from partco_lightning.doctor.checks import Check, Skipped, run_all
from partco_lightning.doctor.children import Children, rank_environments
from partco_lightning.doctor.specimen import Specimen
from partco_lightning.doctor.timing import time_cached_step
from partco_lightning.doctor.training import Setup, first_step
from partco_lightning.errors import PartCoError
from partco_lightning.hardware import has_bfloat16

_REINSTALL = "Install partco-lightning in a fresh environment."
_USE_CPU = "Install a torch built for this GPU and driver, or use --trainer.accelerator cpu."
_USE_FLOAT32 = "Use --trainer.precision 32-true."
_USE_DISK = "Use --data.tokens_on_device false."
_USE_TORCH = "Use --partco.kmeans torch."
_USE_ONE_DEVICE = "Use --trainer.devices 1."
_MAKE_ROOM = "Mend any failure above, and free some memory and room in the temporary folder."


def examine() -> None:
    """Print a line for each check. If any failed, raise a `PartCoError` with their remedies."""
    with TemporaryDirectory(prefix="partco-doctor-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        reference = Reference(_written(Specimen(folder / "tiny")))
        on_two = Setup("cuda" if machine.gpu_count() > 1 else "cpu", ranks=2)
        task = partial(first_step, reference.specimen, on_two)
        with Children(folder / "ranks", task, rank_environments(2)) as ranks:
            ranks.start()  # beside the other checks
            compare_ranks = partial(reference.against_ranks, on_two, ranks)
            run_all(
                [
                    Check("versions", machine.versions, _REINSTALL),
                    Check("faiss distributions", machine.one_faiss, _REINSTALL),
                    Check("devices", machine.devices, _USE_CPU),
                    *_on_the_cpu(reference),
                    *_on_the_gpu(reference, folder),
                    Check("two ranks", compare_ranks, _USE_ONE_DEVICE),
                    Check("cached step", partial(time_cached_step, folder / "wide"), _MAKE_ROOM),
                ]
            )


def _on_the_cpu(reference: Reference) -> list[Check]:
    return [
        Check("float32 on the CPU", reference.take, _REINSTALL),
        Check("bf16 on the CPU", partial(_bfloat16, reference, "cpu"), _USE_FLOAT32),
        Check("faiss on the CPU", centres.faiss_on_cpu, _USE_TORCH, centres.why_no_faiss()),
    ]


def _on_the_gpu(reference: Reference, folder: Path) -> list[Check]:
    no_gpu = machine.why_no_gpu()
    float32 = partial(reference.against_one_process, Setup("cuda"))
    bfloat16 = partial(_bfloat16, reference, "cuda")
    float16 = partial(reference.against_one_process, Setup("cuda", "16-mixed"))
    tokens = partial(reference.against_held_tokens, Setup("cuda"))
    faiss = partial(centres.faiss_on_gpu, folder / "faiss")
    return [
        Check("float32 on the GPU", float32, _USE_CPU, no_gpu),
        Check("bf16 on the GPU", bfloat16, _USE_FLOAT32, no_gpu),
        Check("fp16 on the GPU", float16, _USE_FLOAT32, no_gpu),
        Check("tokens on the GPU", tokens, _USE_DISK, no_gpu),
        Check("faiss on the GPU", faiss, _USE_TORCH, no_gpu or centres.why_no_faiss()),
    ]


def _bfloat16(reference: Reference, accelerator: str) -> str:
    if not has_bfloat16(accelerator):
        raise Skipped("this hardware has no bf16")
    return reference.against_one_process(Setup(accelerator, "bf16-mixed"))


def _written(specimen: Specimen) -> Specimen:
    try:
        specimen.write()
    except OSError as error:
        raise PartCoError(
            f"Cannot write to {specimen.folder}: {error}. Set TMPDIR to a folder with room."
        ) from error
    return specimen
