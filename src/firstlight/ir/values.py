"""The activations that flow between ops."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Value:
    """Rows of activations, one for each token of the step or for each selected token. One op writes it, once."""

    width: int
    float32: bool = True  # or else the compute type, which products take
    selected: bool = False
