"""The stages of a conversion. Each takes a value and returns one, with its part of the report.

read → --cfg → lossy rewrites → recover → exact rewrites → target → write → read back → judge → publish

A live model goes through `rewritten` and `judged_live` alone. A yaml has no weights to judge.
"""
