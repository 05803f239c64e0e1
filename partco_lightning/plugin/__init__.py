"""Thin shells that connect the PartCo module to a Lightning Trainer."""
