"""Pictures, checks and what else follows an answer."""
