"""Rows and seeds, each run as a `partco fit` of its own, and the table of their scores."""
