"""k-means, in torch and in faiss."""
