"""Training many replicas of one model side by side."""
