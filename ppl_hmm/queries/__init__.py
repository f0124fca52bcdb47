"""The exact verbs."""
