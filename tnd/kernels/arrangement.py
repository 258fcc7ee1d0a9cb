"""Orders, groups and lays out points: an array with a row for each."""

import warnings

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import KDTree
from scipy.spatial.distance import squareform
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.manifold import TSNE, spectral_embedding
from sklearn.neighbors import NearestNeighbors

#: Up to this many points are compared pair by pair, by absolute differences, which outliers sway less.
MOST_PAIRED = 4096
#: With more coordinates, a k-d tree rules out few points.
MOST_FOR_A_TREE = 8
_NEIGHBOURS = 5
_GROUPS_OF_A_LONG_ORDER = 512
_MOST_SWEEPS = 30
_MOST_FOR_FULL_KMEANS = 50_000

Neighbours = tuple[np.ndarray, np.ndarray]  # their distances and their numbers


def _distances(points: np.ndarray) -> np.ndarray:
    """Σ √|a − b| for each pair of points, so that many small differences outweigh a few large ones.

    They are in units of the largest, and never zero between two points, which a graph would take for no edge.
    """
    distances = np.concatenate(
        [np.sqrt(np.abs(points[at + 1 :] - p)).sum(axis=1) for at, p in enumerate(points)]
    )
    return squareform(distances.astype(float) / (distances.max(initial=0) or 1) + 1e-9)


def _diffusion_map(distances: np.ndarray, components: int) -> np.ndarray:
    """(points, components): Laplacian eigenmaps of exp(−d² / (rᵢ·rⱼ)), r being a point's neighbour radius."""
    radii = np.partition(distances, nth := min(_NEIGHBOURS, len(distances) - 1), axis=1)[:, nth]
    is_near = distances <= np.maximum.outer(radii, radii)
    affinity = np.exp(-(distances**2) / np.outer(radii, radii)) * is_near
    tree = minimum_spanning_tree(distances).toarray() > 0  # which keeps the graph in one piece
    affinity = np.maximum(affinity, 0.1 * (tree | tree.T))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "k >= N")  # with so few points, SciPy takes its dense solver
        return spectral_embedding(affinity, n_components=components, random_state=0)


def _two_opt(distances: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Reverse stretches of the path while that shortens it (2-opt), which undoes a spectral order's folds."""
    count = len(order)
    # A further point, at no distance from any, stands at both ends and so leaves them free.
    between = np.pad(distances, (0, 1))
    path = np.array([count, *order, count])
    for _ in range(_MOST_SWEEPS):
        before = path.copy()
        steps = between[path[:-1], path[1:]]
        for at in range(count):
            joined = between[path[at]][path[at + 1 : -1]] + between[path[at + 1]][path[at + 2 :]]
            gains = steps[at] + steps[at + 1 :] - joined
            if gains[best := int(gains.argmax())] > 1e-12:
                path[at + 1 : at + 2 + best] = path[at + 1 + best : at : -1].copy()
                steps = between[path[:-1], path[1:]]
        if np.array_equal(path, before):
            break
    return path[1:-1]


def _long_order(points: np.ndarray) -> np.ndarray:
    """Groups in order, and within each its points on the way from the group before to the one after."""
    groups = clusters(points, _GROUPS_OF_A_LONG_ORDER, seed=0, starts=1)
    sizes = np.bincount(groups)
    centres = np.stack([np.bincount(groups, column) for column in points.T], axis=1) / sizes[:, None]
    ranks = np.argsort(order := ordering(centres))
    path = centres[np.concatenate([order[:1], order, order[-1:]])]
    directions = (path[2:] - path[:-2])[ranks].astype(points.dtype)
    return np.lexsort([np.einsum("ij,ij->i", points, directions[groups]), ranks[groups]])


def ordering(points: np.ndarray) -> np.ndarray:
    """The points' numbers along a short path through all. It starts at the end with the lower number."""
    if len(points) < 3:
        return np.arange(len(points))
    if len(points) > MOST_PAIRED:
        order = _long_order(points)
    else:
        distances = _distances(points)
        order = _two_opt(distances, np.argsort(_diffusion_map(distances, 1)[:, 0]))
    return order if order[0] < order[-1] else order[::-1]


def clusters(points: np.ndarray, count: int, seed: int, starts: int = 10) -> np.ndarray:
    """Each point's k-means cluster, numbered from 0 in the order of their first points."""
    if len(points) <= _MOST_FOR_FULL_KMEANS and starts > 1:
        means = KMeans(count, n_init=starts, random_state=seed % 2**32)
    else:
        means = MiniBatchKMeans(count, n_init=starts, batch_size=4096, random_state=seed % 2**32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # equal points make fewer clusters
        _, first, groups = np.unique(means.fit_predict(points), return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[groups]


def _by_tree(points: np.ndarray, asked: np.ndarray, count: int, threads: int) -> Neighbours:
    """Search a k-d tree. Queries in the tree's own order reuse cached leaves, which halves the time."""
    tree = KDTree(points, leafsize=32, balanced_tree=False)
    turn = np.argsort(np.argsort(tree.indices)[asked])
    distances, found = np.empty((len(asked), count), points.dtype), np.empty((len(asked), count), np.intp)
    for at in np.array_split(turn, -(-found.size // 2**20)):  # in pieces, so that it can be interrupted
        distances[at], found[at] = tree.query(points[asked[at]], count, workers=threads)
    return distances, found


def nearest(points: np.ndarray, asked: np.ndarray, count: int, threads: int = 1) -> Neighbours:
    """The distances and the numbers of the `count` other points that are nearest to each one `asked`."""
    is_long = len(points) > MOST_PAIRED
    # Building a tree costs as much as a few hundred searches without one.
    if is_long and points.shape[1] <= MOST_FOR_A_TREE and len(asked) > 256:
        distances, found = _by_tree(points, asked, count + 1, threads)
    else:
        search = NearestNeighbors(algorithm="brute", p=2 if is_long else 1).fit(points)
        distances, found = search.kneighbors(points[asked], count + 1)
    is_other = found != asked[:, None]
    is_other[is_other.all(axis=1), -1] = False  # among equal points, one need not find itself
    return distances[is_other].reshape(-1, count), found[is_other].reshape(-1, count)


def plane(points: np.ndarray, layout: str) -> np.ndarray:
    """(points, 2), by "diffusion" map or "tsne"."""
    if len(points) < 4 or not np.ptp(points, axis=0).any():
        return np.pad(points, ((0, 0), (0, 2)))[:, :2]
    if layout == "tsne":
        tsne = TSNE(perplexity=min(30, (len(points) - 1) / 3), random_state=0, init="random")
        return tsne.fit_transform(points)
    return _diffusion_map(_distances(points), 2)
