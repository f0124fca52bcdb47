"""The public calls on a model and its parameters: exact answers, simulation, checks and forecasts."""
