"""One file for each rewrite, with a `plan(site, options)` that returns an Edit or a reason. `table.py` lists them."""
