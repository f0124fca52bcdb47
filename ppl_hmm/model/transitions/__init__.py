"""How the hidden chain starts and moves on, a component a file."""
