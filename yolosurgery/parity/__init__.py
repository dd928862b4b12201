"""Whether two models are the same: runners, output layouts, measurements, the judge and its diagnosis."""
