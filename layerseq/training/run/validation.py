"""One pass of a run over its validation data."""

from collections.abc import Iterable, Sequence

import numpy as np

from layerseq.compiler.loop.compiling import OnWait
from layerseq.compiler.loop.ensemble_arrays import MemberArrays
from layerseq.compiler.loop.evaluator import Evaluator
from layerseq.training.data.chunks import Chunk
from layerseq.training.run.means import BatchWeights, Means
from layerseq.training.step.member import Member
from layerseq.training.step.steps import validation_step


def validation_means(
    arrays: Sequence[MemberArrays], members: Sequence[Member], chunks: Iterable[Chunk], on_wait: OnWait
) -> dict[Member, dict[str, np.ndarray]]:
    """The mean loss and metrics of these members, which are among those of `arrays`."""
    means = {member: Means() for member in members}
    needed = [own for own in arrays if any(member in means for member in own.members)]
    evaluators = [Evaluator(own, validation_step, on_wait=on_wait) for own in needed]
    weights = BatchWeights("validation")
    for chunk in chunks:
        weight = weights.of(chunk.lengths)
        for evaluator in evaluators:
            for results in evaluator.run(chunk):
                for member, metrics in zip(evaluator.members, results, strict=True):
                    if member in means:  # A vectorized ensemble computes all, also those that have stopped.
                        means[member].add(metrics, weight)
    return {member: mean.result() for member, mean in means.items()}
