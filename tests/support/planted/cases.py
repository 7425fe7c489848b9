"""For each routine of planted.c: its input, its tolerance and its float reference."""

import numpy as np

from harness import Input


def weight(i):
    """Return the weight of this number, by the same hash as in planted.c."""
    return ((i + 1) * 2654435761 % 2**32 >> 24) - 128.0


def safe_divide(x):
    a, b = x.T.astype(float)
    return np.minimum(np.divide(a, b, out=np.zeros(len(x)), where=b != 0), 2**31 - 1)


def sum_edge(x):
    total = x.sum(1)
    return np.where(total >= 70001, 1000, np.fmod(np.trunc(total * 10 / 700), 1000))


def hidden_neuron(x):
    weights = weight(np.arange(6) * 48 + np.arange(48)[:, None] ** 2)
    return np.maximum(x @ weights, 0) @ [2, -1, 2, -1, 2, -1]


def resonator(x):
    """Return the filter's last output, as the sum of the samples times its impulse response."""
    response = [1.0, 1.5]
    while len(response) < 200:
        response.append(1.5 * response[-1] - response[-2])
    return x @ np.array(response[::-1]) / 256


CASES = {
    "safe_divide": (Input(np.int32, 2), 1, safe_divide),
    "gap": (Input(np.int32, 1), 1, lambda x: np.minimum(x[:, 0] / 16, 458751)),
    "sum_edge": (Input(np.int16, 4), 0, sum_edge),
    "marker": (Input(np.int16, 12), 0, lambda x: x.sum(1)),
    "wide_neuron": (Input(np.int8, 400), 0, lambda x: x @ weight(np.arange(400))),
    "hidden_neuron": (Input(np.int8, 48), 0, hidden_neuron),
    "offset_variance": (Input(np.uint16, 16), 1, lambda x: np.minimum(x.var(1), 1000)),
    "resonator": (Input(np.int16, 200), 1.1, resonator),
    "forest_leaf": (Input(np.int16, 20), 0, lambda x: np.zeros(len(x))),
    "edge_energy": (Input(np.uint8, (24, 24)), 0, lambda x: abs(np.diff(x.astype(int))).sum((1, 2))),
}
