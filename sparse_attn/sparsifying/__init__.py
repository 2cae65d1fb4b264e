"""Removes the edges of a trained model, while its outputs stay close to what they were."""
