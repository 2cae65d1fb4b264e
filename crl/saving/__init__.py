"""The one way to save: models and checkpoints, as safetensors with a JSON description."""
