"""What a run leaves for people and for other tools: tables, pictures and the report."""
