"""From features to classes, in memory that grows with the number of images. No Lightning."""

from partco_lightning.kmeans.lloyd import kmeans

__all__ = ["kmeans"]
