"""Safe reading and atomic writing of checkpoints.

`checkpoint.py` is the entry point. A read goes through `container` and `archive` (torch's file formats), `unpickler`
and `allowlist` (the restricted pickle), and then `content_checks`. A write goes through `pickler`, and is read back and
compared by `equality`.
"""
