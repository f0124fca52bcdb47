"""The general path: any program, as a density of one unconstrained vector. Imported on first use, with the tape."""
