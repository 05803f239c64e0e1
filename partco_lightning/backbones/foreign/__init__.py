"""Patch tokens of somebody else's ViT."""
