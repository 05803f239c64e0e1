"""What a run leaves for people: pictures and the report."""
