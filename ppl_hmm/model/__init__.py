"""HMM, its emission families and their priors."""
