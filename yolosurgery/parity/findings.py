"""How a check reports: as a `Finding` with a code, a severity and values. There is one function for each severity.

The values go into the JSON report, so they are plain numbers, strings, lists, dicts or dataclasses of `results`.
`report/findings.py` has a function of the code's name, which takes the values as keywords and returns the sentence.
"""

from typing import Any

from yolosurgery.results import Finding


def failure(code: str, /, **values: Any) -> Finding:
    """Report that the models differ. The verdict is FAIL, and the exit status 1."""
    return Finding(code, "failure", values)


def doubt(code: str, /, **values: Any) -> Finding:
    """Report that the evidence cannot tell. Unless something fails, there is no verdict, and the exit status is 2."""
    return Finding(code, "doubt", values)


def shortfall(code: str, /, **values: Any) -> Finding:
    """Report why a trained model does not count as recovered. It is written, with the verdict CHANGED."""
    return Finding(code, "shortfall", values)


def limitation(code: str, /, **values: Any) -> Finding:
    """Report that a pass claims less than "the same model". `judge.py` says which verdict word that gives."""
    return Finding(code, "limitation", values)


def cause(code: str, /, **values: Any) -> Finding:
    """Report the likely cause of a failure. It does not change the verdict."""
    return Finding(code, "cause", values)


def note(code: str, /, **values: Any) -> Finding:
    """Report something for the report's notes. It does not change the verdict."""
    return Finding(code, "note", values)
