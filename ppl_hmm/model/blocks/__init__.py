"""Blocks of parameters that EM and Gibbs update together, given the expected or the sampled states."""
