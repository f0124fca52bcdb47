"""Arrays in, arrays out: the recursions. Nothing here knows about models."""
