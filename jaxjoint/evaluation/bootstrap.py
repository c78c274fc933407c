"""The Bayesian bootstrap over subjects, which re-estimates the censoring distribution."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxjoint.backend.threads import map_in_threads
from jaxjoint.evaluation.censoring import CensoringWeights, LandmarkOutcomes

BOOTSTRAP_REPLICATE_COUNT = 500
_BATCH_ELEMENT_COUNT = 2**18
"""The target for the number of replicates times the number of rows in one batch."""

Statistic = Callable[[CensoringWeights], np.ndarray]
"""A function that maps the weights of a batch of replicates to an array shaped (..., replicate)."""


def bootstrap_statistics(outcomes: LandmarkOutcomes, statistics: Sequence[Statistic], seed: int) -> list[np.ndarray]:
    """Evaluate `statistics` on common replicates, each of which gives every subject a standard exponential weight.

    The weights depend only on `outcomes` and `seed`.

    Returns:
        An array for each statistic, shaped (..., `BOOTSTRAP_REPLICATE_COUNT`).
    """
    if not statistics:
        return []
    _, first_rows, subject_index = np.unique(outcomes.subject_index, return_index=True, return_inverse=True)
    # Weights are assigned in the order of the subjects' first rows, so that they do not depend on the ids.
    weight_index = np.argsort(first_rows).argsort()[subject_index]
    batch_count = math.ceil(BOOTSTRAP_REPLICATE_COUNT * len(weight_index) / _BATCH_ELEMENT_COUNT)
    batch_size = math.ceil(BOOTSTRAP_REPLICATE_COUNT / batch_count)
    batch_starts = range(0, BOOTSTRAP_REPLICATE_COUNT, batch_size)

    def evaluate_batch(batch_start: int) -> list[np.ndarray]:
        rng = np.random.default_rng([seed, batch_start])
        replicate_count = min(batch_size, BOOTSTRAP_REPLICATE_COUNT - batch_start)
        multiplicity = rng.standard_exponential((len(first_rows), replicate_count)).take(weight_index, axis=0)
        multiplicity *= outcomes.fraction[:, None]
        weights = CensoringWeights(outcomes, multiplicity)
        return map_in_threads(lambda statistic: statistic(weights), statistics)

    batches = map_in_threads(evaluate_batch, batch_starts)
    return [np.concatenate(values, axis=-1) for values in zip(*batches, strict=True)]
