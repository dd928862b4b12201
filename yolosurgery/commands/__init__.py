"""One file for each entry point of the command line and the Python API."""
