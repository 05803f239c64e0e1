"""From images to features: views, and the stores of tokens and part maps. Plain PyTorch."""
