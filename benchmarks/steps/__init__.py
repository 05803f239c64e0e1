"""The ways to take one PartCo-SimGCD step, which `speed.py` times."""
