"""Whether two models compute the same.

Measuring comes first: `verification.py` and `conversion.py` run two models, `decoding/` turns their outputs into
predictions, and `metrics/` fills an `evidence.Evidence`. Each function in `checks/` then turns evidence into findings,
and `judge.py` turns the findings into a verdict. The sentences for the findings are in `report/findings.py`.
"""
