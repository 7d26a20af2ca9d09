"""Decides which arrays of a kernel share one buffer, so that its updates run in place.

An update always writes into the buffer that its start has filled. If the start only copies a
temporary that nothing reads afterwards, that temporary is made in the same buffer, and the start
is left out:

    T = ...                             U = ...
    U.start = copy of T
    U = update of U.start               update U

An input cannot be taken over, since only a call knows whether its memory is free. Code generation
skips that copy in a call whose output is the input's own memory.
"""

from tensorsched.language.definition import Array
from tensorsched.language.overlaps import reshaped_from
from tensorsched.schedule.state import State


def shared_buffers(state: State) -> dict[Array, Array]:
    """For each array that is made in the buffer of a later one, the last of those."""
    owners: dict[Array, Array] = {}
    if not any(plan.definition.update for plan in state.plans.values()):
        return owners
    order = {stage: n for n, stage in enumerate(state.stages())}
    steady = {array for array in state.arrays if array.data is not None}
    for definition in (state.plans[stage].definition for stage in order):
        if definition.inputs and not definition.update and steady.issuperset(definition.inputs):
            steady.update(definition.outputs)
    for start in reversed(order):
        if (update := state.update_started_by(start)) is None:
            continue
        (filled,), (result,) = (state.plans[x].definition.outputs for x in (start, update))
        owners[filled] = owners.get(result, result)
        source = copied_by(state, start)
        if source is None or source not in state.producers or source in {*steady, *state.outputs}:
            continue
        if all(order[state.root_of(reader)] < order[update] for reader in state.readers[source]):
            owners[source] = owners[filled]
    return owners


def copied_by(state: State, stage: int) -> Array | None:
    """If a root stage's nest does nothing but copy a stored array, that array."""
    is_alone = len(state.inside(stage)) == 1
    return reshaped_from(state.plans[stage].definition) if is_alone else None
