"""One function for each command. It checks the paths that it was given, and hands the work to `pipeline/`."""
