"""Seeded clustering in memory that grows with the number of points. Plain PyTorch."""

from partco_lightning.clustering.kmeans import kmeans

__all__ = ["kmeans"]
