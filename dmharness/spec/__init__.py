"""From a spec file to the cells that it asks for."""
