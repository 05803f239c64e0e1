"""Compares faiss's k-means with torch's on the CPU."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from partco_lightning.doctor.checks import Skipped, relative_error, silence, within
from partco_lightning.doctor.children import Children
from partco_lightning.kmeans.lloyd import kmeans
from partco_lightning.kmeans.with_faiss import faiss_is_safe, faiss_kmeans, has_faiss

_CLUSTERS, _POINTS_EACH = 3, 200
_TOLERANCE = 1e-3


def why_no_faiss() -> str | None:
    if faiss_is_safe():
        return None
    return "faiss is used on Linux only" if has_faiss() else "faiss is not installed"


def faiss_on_cpu() -> str:
    return _compare(_own_centres("cpu"))


def faiss_on_gpu(folder: Path) -> str:
    import faiss

    if not faiss.get_num_gpus():
        raise Skipped("this faiss sees no GPU, so it clusters on the CPU")
    return faiss_apart(folder, "cuda")


def faiss_apart(folder: Path, device: str) -> str:
    """In a child, because faiss aborts the process on a GPU that it was not built for."""
    with Children(folder, partial(_own_centres, device), [{}]) as child:
        return _compare(*child.results())


def _own_centres(device: str) -> Tensor:
    """The centre of each point's cluster, which does not depend on how clusters are numbered."""
    found = faiss_kmeans(_points().to(device), _CLUSTERS)
    return found.centres[found.clusters].cpu()


@silence()
def _compare(found: Tensor) -> str:
    expected = kmeans(_points(), _CLUSTERS)
    return within(_TOLERANCE, centres=relative_error(found, expected.centres[expected.clusters]))


def _points() -> Tensor:
    """Clusters so far apart that k-means has one answer."""
    centres = torch.eye(_CLUSTERS).repeat(_POINTS_EACH, 1)
    return centres + 0.03 * torch.randn(centres.shape, generator=torch.Generator().manual_seed(0))
