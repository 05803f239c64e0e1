"""Places a collection on a plane, in time that grows linearly with it."""

import torch
from torch import Tensor

from partco_lightning.kmeans.nearest import chunks

_LANDMARKS = 1000
_NEIGHBOURS = 4


def flatten(features: Tensor) -> Tensor:
    """Unit `features` to points in the unit square, (images, 2).

    A sample is laid out by t-SNE. Each other image goes between its nearest ones in the sample.
    """
    from sklearn.manifold import TSNE  # slow to import

    generator = torch.Generator().manual_seed(0)
    sample = torch.randperm(len(features), generator=generator)[:_LANDMARKS]
    landmarks = features[sample]
    if len(sample) <= _NEIGHBOURS:
        return torch.rand(len(features), 2, generator=generator)
    perplexity = min(20, (len(sample) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, max_iter=400, init="random", random_state=0)
    places = torch.from_numpy(tsne.fit_transform(landmarks.numpy())).float()
    points = torch.empty(len(features), 2)
    for rows in chunks(len(features), len(sample)):
        cosines, nearest = (features[rows] @ landmarks.T).topk(_NEIGHBOURS)
        points[rows] = ((cosines * 50).softmax(dim=1)[..., None] * places[nearest]).sum(dim=1)
    points[sample] = places
    points -= points.amin(dim=0)
    return points / points.amax(dim=0).clamp_min(1e-6)
