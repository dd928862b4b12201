"""One file for each rewrite, with a `plan(site, request)` that returns an Edit or a reason. `table.py` lists them."""
