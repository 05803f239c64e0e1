"""Datasets as tables, their views, the stores of tokens and part maps, and the DataModule."""
