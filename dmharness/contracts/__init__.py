"""What methods, tasks and datasets implement. Plugins import these modules by name."""
