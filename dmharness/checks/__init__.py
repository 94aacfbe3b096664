"""The contract checks behind `dmharness check` and `dmharness.testing`."""
