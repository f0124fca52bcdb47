"""Hidden Markov models as Pyro programs."""
