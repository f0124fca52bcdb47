"""How a Pyro program is run at one draw or at many, and what can be learned of it by running it."""
