"""The Pyro layer: a hidden chain as enumerated sites, and as one site summed out by the kernels."""
