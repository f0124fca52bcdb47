"""Learning parameters: point estimates and posteriors."""
