"""Two bases over a graph's nodes: the principal components of their means, and the Laplacian's eigenvectors."""

from dataclasses import dataclass

import networkx as nx
import numpy as np
import torch
from jaxtyping import Float
from scipy.sparse.csgraph import laplacian
from torch import Tensor

from tl_probing.data.arguments import as_integer
from tl_probing.graphs.task.structure import compute_undirected_adjacency

type NodeMeans = Float[Tensor | np.ndarray, "node d"]

_EIGENVALUE_TOLERANCE = 1e-9
# Relative to the largest, a singular value this small is float32 rounding.
RANK_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class NodePCA:
    """The principal components that have any variance, largest first.

    Attributes:
        scores: Each node's coordinates.
        axes: Orthonormal directions in the activations' space.
        explained: Each component's fraction of the variance.
    """

    scores: Float[np.ndarray, "node pc"]
    axes: Float[np.ndarray, "d pc"]
    explained: Float[np.ndarray, " pc"]

    def plane(self, pcs: tuple[int, int]) -> Float[np.ndarray, "node 2"]:
        """Select two principal components.

        Args:
            pcs: Two principal components, numbered from 1.

        Returns:
            The scores, of shape [node, 2].

        Raises:
            ValueError: Unless `pcs` is two different components that have variance.
        """
        components = [as_integer("pcs", pc) for pc in np.ravel(pcs)]
        if (
            len(components) != 2
            or len(set(components)) != 2
            or min(components) < 1
            or max(components) > len(self.explained)
        ):
            raise ValueError(f"pcs must be two different components from 1 to {len(self.explained)}, got {pcs}.")
        return self.scores[:, [pc - 1 for pc in components]]


def pca(node_means: NodeMeans) -> NodePCA:
    """Compute the principal components of node means, centered on their unweighted mean.

    Args:
        node_means: Shape [node, d].

    Returns:
        The components, each signed so that its score of largest magnitude is positive.

    Raises:
        ValueError: If the means are not finite, or all equal.
    """
    means = as_node_matrix(node_means)
    if (means == means[0]).all():
        raise ValueError("All nodes have the same mean, so there is no geometry to measure.")
    left_vectors, singular_values, right_vectors = np.linalg.svd(means - means.mean(axis=0), full_matrices=False)
    rank = min(len(means) - 1, int((singular_values > RANK_TOLERANCE * singular_values[0]).sum()))
    sign = np.sign(left_vectors[np.abs(left_vectors).argmax(axis=0), np.arange(len(singular_values))])
    explained = singular_values**2 / (singular_values**2).sum()
    return NodePCA(
        (left_vectors * singular_values * sign)[:, :rank], (right_vectors.T * sign)[:, :rank], explained[:rank]
    )


def compute_spectral_layout(graph: nx.Graph) -> Float[np.ndarray, "node mode"]:
    """Return the Laplacian's lowest two non-constant eigenvectors, and any that tie with the second.

    The basis of a degenerate eigenspace depends on the solver, so only the span is meaningful.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(laplacian(compute_undirected_adjacency(graph).astype(float)))
    if len(eigenvalues) < 3 or eigenvalues[1] <= _EIGENVALUE_TOLERANCE * eigenvalues[-1]:
        raise ValueError("The graph is disconnected or has fewer than three nodes, so it has no spectral layout.")
    return eigenvectors[:, 1 : (eigenvalues <= eigenvalues[2] + _EIGENVALUE_TOLERANCE * eigenvalues[-1]).sum()]


def as_node_matrix(node_means: NodeMeans, *graphs: nx.Graph) -> Float[np.ndarray, "node d"]:
    """Convert `node_means` to float64, and check that it is finite and has a row for each node of every graph."""
    if isinstance(node_means, Tensor):
        node_means = node_means.detach().cpu().to(torch.float64).numpy()
    means = np.asarray(node_means, dtype=np.float64)
    if means.ndim != 2:
        raise ValueError(f"node_means must have the shape [node, d], got {list(means.shape)}.")
    for graph in graphs:
        if len(graph) != len(means):
            raise ValueError(f"The graph has {len(graph)} nodes, but there are {len(means)} rows of node means.")
    if missing := np.flatnonzero(~np.isfinite(means).all(axis=1)).tolist():
        raise ValueError(f"Rows {missing} are not finite. If the walks missed those nodes, average over more tokens.")
    return means
