"""Part maps and the part loss. Plain PyTorch."""
