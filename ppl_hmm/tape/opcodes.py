"""The instruction set."""

from enum import IntEnum, auto


class Op(IntEnum):
    """Truth is 1.0 or 0.0. Elementwise operations are named after the torch function that they match."""

    ADD = 0
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    MAXIMUM = auto()
    PEAK = auto()  # A maximum without a derivative, for shifts that cancel.
    LT = auto()
    LE = auto()
    EQ = auto()
    WHERE = auto()
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    LOG1P = auto()
    EXPM1 = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    TANH = auto()
    SIN = auto()  # From here to POW, a scalar loop redoes the arguments that the vector loop cannot take.
    COS = auto()
    POW = auto()
    LGAMMA = auto()  # From here to FLOOR, scalar loops only.
    DIGAMMA = auto()
    ERF = auto()
    ERFC = auto()
    ATAN2 = auto()
    FLOOR = auto()
    SUM = auto()
    GATHER = auto()
    FOREIGN = auto()
