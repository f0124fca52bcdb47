"""Emission families, a file each."""
