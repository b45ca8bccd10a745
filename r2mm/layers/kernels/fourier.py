"""A circulant 4×4 product in 5 multiplications in place of 16.

There is one for each real frequency of the discrete Fourier transform, and three for the complex one, by Gauss's trick.
"""

FOURIER_INPUT = ((1, 1, 1, 1), (1, -1, 1, -1), (1, 1, -1, -1), (0, 1, 0, -1), (1, 0, -1, 0))
FOURIER_WEIGHT = ((1, 1, 1, 1), (1, -1, 1, -1), (2, 0, -2, 0), (-2, 2, 2, -2), (2, 2, -2, -2))
FOURIER_OUTPUT = ((1, 1, 1, 1, 0), (1, -1, 1, 0, -1), (1, 1, -1, -1, 0), (1, -1, -1, 0, 1))
