"""A run's folder: claiming it, training into it, and reading it back."""
