"""A model bound to its data and its parameters, as every verb sees it."""
