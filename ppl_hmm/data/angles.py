"""Draws of angles, in radians, along their first axis."""

import numpy as np


def circular_mean(angles: np.ndarray) -> np.ndarray:
    return np.arctan2(np.sin(angles).mean(0), np.cos(angles).mean(0))


def nearest_to(centre: np.ndarray | float, angles: np.ndarray) -> np.ndarray:
    """The same angles, each moved by whole turns to within pi of the centre."""
    return angles - 2 * np.pi * np.round((angles - centre) / (2 * np.pi))


def about_their_mean(angles: np.ndarray) -> np.ndarray:
    """So that draws near pi are not split between the two ends."""
    return nearest_to(circular_mean(angles), angles)
