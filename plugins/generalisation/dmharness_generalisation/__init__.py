"""The generalisation task. `task` trains, and `report` reads stored results without torch."""
