"""The judge's checks.

A check is a function that takes evidence and yields findings. It changes nothing, and never sees what another check
found. `judge.py` lists the checks that each command runs. docs/architecture.md shows how to add one.
"""
