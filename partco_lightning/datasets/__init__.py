"""Where tables come from: benchmarks in their official layouts, folders, and the demo."""
