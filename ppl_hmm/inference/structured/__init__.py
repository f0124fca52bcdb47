"""Fits and posteriors of an HMM with more structure than the kernels know."""
