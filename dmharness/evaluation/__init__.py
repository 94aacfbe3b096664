"""Scores for a trained model: task metrics and intrinsic measures of its latent."""
