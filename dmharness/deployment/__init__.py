"""Saved models: packing them, writing them out, and predicting with them."""
