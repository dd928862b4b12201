"""The steps of each command, from opening the model to publishing the result.

A conversion goes:

    read → --cfg → lossy rewrites → recover → exact rewrites → target → write → read back → judge → publish

`stages.py` has the steps from --cfg to the target, each of which takes a `Job` and returns one. `convert.py` runs them
on a file, `live.py` on a model in memory, `model_yamls.py` on a yaml, and `merge.py` on several models. `export.py`,
`verify.py` and `bench.py` are the other commands. `preflight.py` refuses models that cannot serve as a reference.
"""
