"""`partco review`. torch is imported only where it is needed, so that a review opens at once."""
