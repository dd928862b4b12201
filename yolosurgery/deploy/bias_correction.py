"""Bias correction for INT8 (Nagel et al. 2019, arXiv 1906.04721).

Rounding a filter's weights shifts the mean of its output, because its inputs do not have a mean of zero. Those shifts
add up over the layers. Each is known from the calibration images, so it can be taken out of the filter's bias.
"""

import numpy as np


def correct_bias(bias: np.ndarray, weight_error: np.ndarray, input_means: np.ndarray) -> np.ndarray:
    """Return a convolution's bias, less the mean shift that rounding its weights gives its output.

    Args:
        bias: Of shape (filters,).
        weight_error: The rounded weights minus the exact ones, in torch's layout: (filters, inputs per group, ...).
        input_means: The mean of each of the convolution's input channels.
    """
    filters, inputs_per_group = weight_error.shape[:2]
    means = input_means.reshape(-1, 1, inputs_per_group)  # one row for each group
    error_per_input = weight_error.reshape(len(means), filters // len(means), inputs_per_group, -1).sum(3)
    return (bias - (error_per_input * means).sum(2).ravel()).astype(bias.dtype)
