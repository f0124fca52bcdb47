"""Fits and posteriors."""
