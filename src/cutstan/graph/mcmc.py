"""A Metropolis random walk over a space of updates that is too large to enumerate."""

from collections.abc import Callable, Iterator
from math import inf
from random import Random

from cutstan.errors import CutstanError
from cutstan.graph.decisions import count_decisions
from cutstan.graph.space import Space, Update

Blocks = tuple[int, ...]
Choices = dict[str, tuple[int, int]]  # shared variable -> the rank of its decision, and the number of decisions


def walk(space: Space, score: Callable[[Update], float], seed: int = 0) -> Iterator[tuple[int, Update]]:
    """Yields (posterior fingerprint, update) after each step, starting from the declared cut.

    The target is prior(description) × exp(score(posterior)). The prior is uniform over the ordered partitions of the
    declared modules (over their orders, if merging is off) and, given one, uniform over its decision sets. `score` is
    called once for each distinct posterior proposed.

    A step either moves one module or redraws one decision. The move is symmetric on ordered partitions, and any
    decision that it invalidates is redrawn from the prior. So the acceptance ratio is that of exp(score).
    """
    rng = Random(seed)
    scores: dict[int, float] = {}

    def evaluate_state(blocks: Blocks, choices: Choices) -> tuple[int, Update] | None:
        try:
            update = space.build_update(blocks, {variable: rank for variable, (rank, _) in choices.items()})
        except CutstanError:
            return None
        fingerprint = space.compute_fingerprint(update.factorisation)
        if fingerprint not in scores:
            scores[fingerprint] = score(update)
        return fingerprint, update

    blocks = tuple(1 << module_index for module_index in range(len(space.structure.modules)))
    choices = {variable: (0, count) for variable, count in _count_decisions_by_variable(space, blocks).items()}
    state = evaluate_state(blocks, choices)
    assert state is not None
    while True:
        new_blocks, retained_choices = blocks, dict(choices)
        if rng.random() < 0.5:
            new_blocks = _move_module(blocks, 1 << rng.randrange(len(space.structure.modules)), space.merge, rng)
        elif retained_choices:
            del retained_choices[rng.choice(list(retained_choices))]
        new_choices = {
            variable: retained_choices[variable]
            if retained_choices.get(variable, (0, 0))[1] == count
            else (rng.randrange(count), count)
            for variable, count in _count_decisions_by_variable(space, new_blocks).items()
        }
        proposal = evaluate_state(new_blocks, new_choices)
        threshold = scores[state[0]] - rng.expovariate(1)
        if proposal and (scores[proposal[0]] > threshold or threshold == -inf):
            blocks, choices, state = new_blocks, new_choices, proposal
        yield state


def _count_decisions_by_variable(space: Space, blocks: Blocks) -> dict[str, int]:
    return {
        variable: count_decisions(len(sharing_blocks))
        for variable, sharing_blocks in space.find_sharing_blocks(blocks).items()
    }


def _move_module(blocks: Blocks, module_bit: int, merge: bool, rng: Random) -> Blocks:
    """Removes `module_bit` from its block, and reinserts it as a new block or, with `merge`, into any block."""
    new_blocks = [block & ~module_bit for block in blocks if block != module_bit]
    index = rng.randrange(len(new_blocks) * (1 + merge) + 1)
    if index <= len(new_blocks):
        new_blocks.insert(index, module_bit)
    else:
        new_blocks[index - len(new_blocks) - 1] |= module_bit
    return tuple(new_blocks)
