"""Tests of collectives among a subset of the ranks: `join` and process sets."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    Net,
    assert_close,
    assert_matches_reference,
    make_batch,
    make_global_batch,
    make_momentum,
    make_step_function,
    train_reference,
)
from test_collectives import MODES, MismatchError, make_input, run_in_mode, stack_all_inputs

import hvd_accum.tensorflow as hvd


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", MODES)
def test_joined_rank_contributes_identity_element(mode):
    if hvd.rank() != 0:
        x, active_inputs = -make_input(hvd.rank()), -stack_all_inputs()[1:]
        references = {hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max, hvd.Product: np.prod}
        for op, reference in references.items():
            tensors = [x, x.astype("int32"), tf.cast(x, tf.bfloat16)]
            results = hvd.grouped_allreduce(tensors, op=op, prescale_factor=2)
            assert_close(results, [reference(2 * active_inputs, 0)] * 3)
        assert_close([hvd.allreduce(x)], [active_inputs.sum(0) / 3])
    if hvd.rank() == 1:
        assert hvd.allreduce(5, op=hvd.Sum) == 5
    assert run_in_mode(mode, hvd.join) == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_optimizer_updates_while_other_rank_is_joined(mode):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_momentum(), aggregation_frequency=2)
    step = make_step_function(
        mode, lambda batch: (optimizer.apply_gradients(net.compute_gradients(batch)), None)[1]
    )
    for index in range(2 + 4 * hvd.rank()):
        step(make_batch(hvd.rank(), index))
    hvd.broadcast_variables(net.variables, hvd.join())
    windows = [
        make_global_batch([0, 1]),
        make_global_batch([2, 3], ranks=[1]),
        make_global_batch([4, 5], ranks=[1]),
    ]
    assert_matches_reference(
        net.variables, train_reference(Net(), make_momentum(), windows).variables
    )


@pytest.mark.ranks(3)
def test_process_set_restricts_collectives_to_members():
    rank, all_x = hvd.rank(), stack_all_inputs()
    outer, middle = hvd.add_process_set([2, 0]), hvd.add_process_set(hvd.ProcessSet([1]))
    process_set, members = (middle, [1]) if rank == 1 else (outer, [0, 2])
    assert (process_set.size(), process_set.rank(), process_set.ranks) == (
        len(members),
        members.index(rank),
        members,
    )
    assert outer.included() == (rank != 1) == hvd.process_set_included_op(outer.process_set_id)
    assert hvd.size_op(outer.process_set_id) == 2
    assert (hvd.global_process_set.ranks, hvd.global_process_set.rank()) == ([0, 1, 2], rank)

    def run_collectives(x):
        return [
            hvd.allreduce(x, process_set=process_set),
            hvd.allgather(x, process_set=process_set),
            hvd.broadcast(x, members[-1], process_set=process_set),
            hvd.alltoall(x[:2], process_set=process_set),
            hvd.reducescatter(x, process_set=process_set),
        ]

    xs, size, group_rank = all_x[members], process_set.size(), process_set.rank()
    expected = [xs.mean(0), np.concatenate(xs), xs[-1]]
    expected.append(np.concatenate([np.split(x[:2], size)[group_rank] for x in xs]))
    expected.append(np.array_split(xs.mean(0), size)[group_rank])
    for mode in MODES:
        assert_close(run_in_mode(mode, run_collectives, all_x[rank]), expected)
    assert hvd.broadcast_object_fn(members[-1], process_set=process_set)(rank) == members[-1]

    net = Net()
    optimizer = hvd.DistributedOptimizer(make_momentum(), process_set=process_set)
    optimizer.apply_gradients(net.compute_gradients(make_batch(rank, 0)))
    reference = train_reference(Net(), make_momentum(), [make_global_batch([0], ranks=members)])
    assert_close(net.variables, reference.variables)

    x = tf.Variable(1.0)
    with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum, process_set=outer) as tape:
        loss = x * (rank + 1)
    assert tape.gradient(loss, x) == (2 if rank == 1 else 4)

    with pytest.raises(ValueError, match="not in the process set"):
        hvd.allreduce(1.0, process_set=outer if rank == 1 else middle)
    with pytest.raises(ValueError, match="already registered"):
        hvd.add_process_set([0, 2])
    with pytest.raises(ValueError, match="has 3 ranks"):
        hvd.add_process_set([0, 1, 3])
    with pytest.raises(MismatchError, match="the members"):
        hvd.add_process_set([rank])
    outer_id = outer.process_set_id
    removed = [hvd.remove_process_set(s) for s in (outer, middle, outer, hvd.global_process_set)]
    assert removed == [True, True, False, False]
    assert (outer.size(), hvd.process_set_included_op(outer_id)) == (None, -3)
    with pytest.raises(ValueError, match="not registered"):
        hvd.allreduce(1.0, process_set=outer)


@pytest.mark.ranks(3)
def test_init_registers_all_groups_of_split_communicator():
    from mpi4py import MPI

    rank = hvd.rank()
    split_set, pair = hvd.ProcessSet(MPI.COMM_WORLD.Split(rank % 2)), hvd.ProcessSet([1, 2])
    hvd.init(process_sets=[split_set, pair])
    assert split_set.ranks == ([1] if rank == 1 else [0, 2])
    assert hvd.allgather_object(split_set.process_set_id) == [1, 2, 1]
    assert hvd.allreduce(rank + 1, op=hvd.Sum, process_set=split_set) == (2 if rank == 1 else 4)
    assert all(hvd.remove_process_set(hvd.ProcessSet(ranks)) for ranks in ([0, 2], [1], [1, 2]))
