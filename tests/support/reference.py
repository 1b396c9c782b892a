"""The NumPy references as an oracle, and comparisons with them."""

import numpy as np

from besra.graph import Graph


def compute_reference_outputs(
    graph: Graph, inputs: dict[str, np.ndarray], names: list[str] | None = None
) -> dict[str, np.ndarray]:
    """Return the named tensors, or the graph's outputs, as the operators' NumPy references compute them."""
    static_graph = graph.specialise({name: x.shape for name, x in inputs.items()}, names)
    feeds = {static_graph.names[name]: x for name, x in inputs.items()}
    return dict(
        zip(
            static_graph.outputs,
            static_graph.evaluate(feeds, list(static_graph.outputs.values())),
            strict=True,
        )
    )


def sample_normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual: np.ndarray, expected: np.ndarray) -> None:
    """Assert equal shapes, and a relative error of at most 1e-4 in the L2 norm."""
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)
