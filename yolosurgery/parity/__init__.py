"""Measuring that two models compute the same: inputs, comparison, metrics and the report."""
