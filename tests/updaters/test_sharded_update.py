"""`shard_update=True` matches large-batch training, with a subset of the slots on each rank."""

import numpy as np
import pytest
import tensorflow as tf
from checkpoint_helpers import (
    VERSION_1_DIRECTORY,
    get_tf_variables,
    train_weighted_steps,
    use_single_rank_process_set,
)
from models import fit_reference, make_dataset, make_examples, make_global_batches, make_regressor
from oracle import (
    DEFAULT_FAMILY,
    DENSE_ONLY,
    FAMILIES,
    KERAS_FAMILIES,
    KERAS_VERSIONS,
    Net,
    assert_close,
    assert_matches_reference,
    concatenate_batches,
    get_keras,
    get_optimizer_module,
    get_slot_values,
    get_tf_variable,
    list_builtin_optimizers,
    make_adam,
    make_batch,
    make_global_batch,
    make_momentum,
    make_step_function,
    merge_duplicate_rows,
    train_reference,
)

import hvd_accum as hvd


def make_sharded_optimizer(optimizer, k=2, **options):
    return hvd.DistributedOptimizer(optimizer, k, shard_update=True, **options)


def run_micro_steps(net, optimizer, steps, mode="eager"):
    step = make_step_function(
        mode, lambda data: (optimizer.apply_gradients(net.compute_gradients(data)), 0)[1]
    )
    for index in steps:
        step(make_batch(hvd.rank(), index))


def make_window_batches(count):
    return [make_global_batch([2 * index, 2 * index + 1]) for index in range(count)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "cls"), [p for p in list_builtin_optimizers() if p.values[0] != "v1"]
)
def test_builtin_optimizer_matches_reference(family, cls):
    if (family, cls.__name__) == ("keras2", "Nadam"):
        with pytest.raises(ValueError, match="would change Keras 2's Nadam"):
            make_sharded_optimizer(cls())
        return
    net, expected = (Net(family, sparse=cls.__name__ not in DENSE_ONLY) for _ in range(2))
    run_micro_steps(net, make_sharded_optimizer(cls(0.02)), range(4))
    assert_matches_reference(
        net.variables, train_reference(expected, cls(0.02), make_window_batches(2)).variables
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("family", "mode"),
    [*((f, "function") for f in FAMILIES), (DEFAULT_FAMILY, "eager"), (DEFAULT_FAMILY, "xla")],
)
@pytest.mark.slow
def test_joined_rank_updates_owned_variables(family, mode):
    def make_optimizer():
        if family == "v1":
            return make_adam(family)
        return get_optimizer_module(family).Adam(0.05, epsilon=0.1, global_clipnorm=0.2)

    lengths, net, optimizer = (5, 2, 0), Net(family), make_sharded_optimizer(make_optimizer())
    optimizer.build(net.variables)
    run_micro_steps(net, optimizer, range(lengths[hvd.rank()]), mode)
    make_step_function(mode.replace("xla", "eager"), lambda: (optimizer.flush(), 0)[1])()
    global_batches = [
        concatenate_batches(
            make_batch(r, s) for r, n in enumerate(lengths) for s in range(start, min(start + 2, n))
        )
        for start in (0, 2, 4)
    ]
    assert_matches_reference(
        net.variables, train_reference(Net(family), make_optimizer(), global_batches).variables
    )
    slot_sizes = hvd.allgather_object(
        sum(slot.size for slot in get_slot_values(optimizer) if slot.size > 1)
    )
    assert slot_sizes == [2 * 33, 2 * 15, 2 * 10]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("final_call", ["flush", "join"])
def test_two_optimizers_update_when_one_rank_owns_no_variables(final_call):
    variables, reference_variables = ([tf.Variable([1.0, 2.0]) for _ in range(2)] for _ in range(2))
    optimizers, reference_optimizers = (
        [make_sharded_optimizer(make_adam(), 1) for _ in variables],
        [make_adam() for _ in variables],
    )
    for step in range(3):
        if step < 1 + 2 * hvd.rank():
            for weight, optimizer in zip(variables, optimizers):
                optimizer.apply_gradients([(weight * (1 + hvd.rank()), weight)])
        for weight, optimizer in zip(reference_variables, reference_optimizers):
            optimizer.apply_gradients([(weight * (2.0 if step else 1.5), weight)])
    if final_call == "join":
        hvd.join()
    else:
        for optimizer in optimizers:
            optimizer.flush()
    assert_matches_reference(variables, reference_variables)
    assert [int(optimizer.iterations.numpy()) for optimizer in optimizers] == [3, 3]


@pytest.mark.ranks(2)
def test_only_copied_slots_are_reinitialized_after_broadcast():
    class SlotSumOptimizer(tf.compat.v1.train.GradientDescentOptimizer):
        def _create_slots(self, variables):
            for variable in variables:
                self._get_or_make_slot(variable, variable.read_value(), "copy", "copy")
                self._zeros_slot(variable, "zeros", "zeros")

        def _resource_apply_dense(self, gradient, variable):
            slots = [self.get_slot(variable, name) for name in ("copy", "zeros")]
            return variable.assign(tf.add_n(slots) - gradient)

    # Rank 1 starts at 0, where the two slots are equal.
    weights = [tf.Variable([0.0 if hvd.rank() else 5.0], name=name) for name in "ab"]
    optimizer = make_sharded_optimizer(SlotSumOptimizer(1.0), 1)
    optimizer.build(weights)
    hvd.broadcast_variables(weights, 0)
    optimizer.apply_gradients([(tf.ones(1), weight) for weight in weights])
    assert_matches_reference(weights, [[4], [4]])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option", ["transform", "compression"])
def test_transform_and_compression_match_reference(option):
    def clip_gradients(pairs):
        gradients, weights = zip(*pairs)
        return zip(tf.clip_by_global_norm(gradients, 0.5)[0], weights)

    net, expected, reference_optimizer = Net(), Net(), make_momentum(global_clipnorm=0.3)
    value = clip_gradients if option == "transform" else hvd.Compression.fp16
    run_micro_steps(
        net,
        make_sharded_optimizer(make_momentum(global_clipnorm=0.3), **{option: value}),
        range(4),
        "function",
    )
    for data in make_window_batches(2):
        pairs = merge_duplicate_rows(expected.compute_gradients(data))
        reference_optimizer.apply_gradients(
            clip_gradients(pairs) if option == "transform" else pairs
        )
    assert_matches_reference(
        net.variables, expected.variables, 2e-5 if option == "transform" else 1e-3
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", [*KERAS_FAMILIES, "skip_nonfinite"])
def test_overflow_in_one_shard_skips_update_on_all_ranks(family):
    is_scaled, family = family != "skip_nonfinite", family.replace("skip_nonfinite", DEFAULT_FAMILY)
    weights = [tf.Variable([1.0], name=name) for name in "ab"]
    optimizer = make_sharded_optimizer(make_momentum(family), 1, skip_nonfinite=not is_scaled)
    if is_scaled:
        optimizer = get_keras(family).mixed_precision.LossScaleOptimizer(
            optimizer, initial_scale=2.0
        )
    step = tf.function(lambda first: optimizer.apply_gradients(zip([first, tf.ones(1)], weights)))
    step(tf.constant([np.inf if hvd.rank() else 1.0]))
    assert_matches_reference(weights, [[1], [1]])
    step(tf.constant([1.0]))
    assert_matches_reference(weights, [[0.95], [0.95]])  # the scale is now 1


@pytest.mark.ranks(2)
def test_large_and_local_variables_match_reference_after_slot_broadcast():
    def create_variables():
        return [tf.Variable(tf.ones(n), name=f"w{n}") for n in (300_000, 299_999, 70_000, 3)]

    variables, reference_variables, optimizer, reference_optimizer = (
        create_variables(),
        create_variables(),
        make_sharded_optimizer(make_adam()),
        make_adam(),
    )
    optimizer.register_local_var(variables[-1])
    step = make_step_function(
        "function", lambda f: (optimizer.apply_gradients((w * f, w) for w in variables), 0)[1]
    )
    for _ in range(2):
        step(tf.constant(1.0 + hvd.rank()))
        step(tf.constant(3.0 + hvd.rank()))
        hvd.broadcast_variables(optimizer.variables, 0)
        factors = [2.5, 2.5, 2.5, (2 + hvd.rank()) / 2]
        reference_optimizer.apply_gradients(
            (w * factor, w) for w, factor in zip(reference_variables, factors)
        )
    assert_close(variables, reference_variables)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparsely_updated_table_is_not_broadcast(name, monkeypatch):
    from hvd_accum.ops.transport import TensorTransport

    sizes, start_broadcast = [], TensorTransport.start_broadcast
    monkeypatch.setattr(
        TensorTransport,
        "start_broadcast",
        lambda s, t, r: sizes.append(np.prod(t.shape)) or start_broadcast(s, t, r),
    )

    def apply_sparse_update(optimizer, ids, scale):
        table = tf.Variable(tf.ones((1000, 2)), name="embeddings")
        bias = tf.Variable([1.0], name="bias")
        rows = tf.IndexedSlices(tf.fill((len(ids), 2), scale), tf.constant(ids), [1000, 2])
        optimizer.apply_gradients([(rows, table), (tf.ones(1), bias)])
        return table, bias

    optimizer_class = getattr(get_optimizer_module(DEFAULT_FAMILY), name)
    assert_matches_reference(
        apply_sparse_update(make_sharded_optimizer(optimizer_class(), 1), [hvd.rank()], 1.0),
        apply_sparse_update(optimizer_class(), [0, 1], 0.5),
    )
    assert max(sizes, default=0) <= 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("is_saved_sharded", "is_restored_sharded"), [(True, True), (True, False), (False, True)]
)
@pytest.mark.parametrize("family", [DEFAULT_FAMILY, "v1"])
def test_checkpoint_restores_with_or_without_sharding(
    family, is_saved_sharded, is_restored_sharded, shared_path
):
    def build_training_state(seed, **options):
        return Net(family, seed), hvd.DistributedOptimizer(make_adam(family), 2, **options)

    net, optimizer = build_training_state(0, shard_update=is_saved_sharded)
    train_weighted_steps(net, optimizer, range(3))
    hvd.save_checkpoint(shared_path, get_tf_variables(net), optimizer)
    train_weighted_steps(net, optimizer, [3])
    resumed, optimizer = build_training_state(1, shard_update=is_restored_sharded)
    optimizer.build(resumed.variables)
    assert hvd.restore_checkpoint(shared_path, get_tf_variables(resumed), optimizer) == 3
    train_weighted_steps(resumed, optimizer, [3])
    assert_matches_reference(resumed.variables, net.variables)

    with use_single_rank_process_set() as process_set:
        single_rank_net, optimizer = build_training_state(
            1, shard_update=is_restored_sharded, process_set=process_set
        )
        optimizer.build(single_rank_net.variables)
        hvd.restore_checkpoint(shared_path, get_tf_variables(single_rank_net), optimizer)
        data = make_global_batch([3], lambda rank, step: 2)
        optimizer.apply_gradients(single_rank_net.compute_gradients(data), weight=len(data[0]))
    assert_close(single_rank_net.variables, net.variables)


@pytest.mark.ranks(3)
def test_version_1_checkpoint_restores_with_sharding():
    nets = [Net("v1", seed=1) for _ in range(2)]
    for net, shard_update in zip(nets, (True, False)):
        optimizer = hvd.DistributedOptimizer(make_momentum("v1"), 3, shard_update=shard_update)
        assert hvd.restore_checkpoint(VERSION_1_DIRECTORY, net.variables, optimizer) == 4
        train_weighted_steps(net, optimizer, [4, 5])
    assert_matches_reference(nets[0].variables, nets[1].variables)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize(
    ("family", "jit"), [*((f, False) for f in KERAS_VERSIONS), (DEFAULT_FAMILY, True)]
)
def test_fit_with_ema_and_uneven_shards_matches_reference_and_saves_on_one_rank(
    family, jit, tmp_path
):
    def make_optimizer():
        return make_momentum(family, use_ema=True, ema_momentum=0.5)

    data = [[make_examples(rank, step) for step in range(5 - 3 * rank)] for rank in range(2)]
    model = make_regressor(family, seed=hvd.rank())
    model.compile(
        make_sharded_optimizer(make_optimizer()),
        get_keras(family).losses.MeanSquaredError(),
        jit_compile=jit,
    )
    callbacks = [hvd.callbacks.AccumulationCallback()]
    model.fit(make_dataset(data[hvd.rank()]), callbacks=callbacks, verbose=0)
    assert_matches_reference(
        model.weights,
        fit_reference(
            make_regressor(family), make_optimizer(), make_global_batches(data, 2)
        ).weights,
    )
    file_names = ["model.keras", "model.h5"] if hvd.rank() == 0 and not jit else []
    for name in file_names:
        model.save(tmp_path / name)
        loaded = get_keras(family).models.load_model(tmp_path / name)
        assert_close(loaded.weights, model.weights)
        velocities = getattr(loaded.optimizer, "momentums", [])
        assert not any(np.any(get_tf_variable(velocity)) for velocity in velocities)
        assert int(loaded.optimizer.iterations.numpy()) == 0


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("kind", [*KERAS_FAMILIES, "scaled"])
def test_keras_files_contain_weights_but_no_sharded_slots(kind, tmp_path):
    keras = get_keras(family := kind.replace("scaled", KERAS_VERSIONS[-1]))

    def make_compiled_model():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        optimizer = make_sharded_optimizer(make_adam(family), 1)
        scaler_class = keras.mixed_precision.LossScaleOptimizer
        model.compile(
            scaler_class(optimizer) if kind == "scaled" else optimizer, "mse", run_eagerly=True
        )
        return model

    model, data = make_compiled_model(), make_examples(hvd.rank(), 0)
    model.train_on_batch(*data)
    is_keras_3 = family == "keras3"
    file_names = ["model.keras"]
    # Loading a SavedModel imports tf_keras, whose classes would replace those of Keras 2.15.
    if keras.__name__ == "tf_keras" and hvd.rank() == 1:
        file_names.append("saved_model")
    for name in file_names:
        model.save(path := str(tmp_path / name))
        loaded = keras.models.load_model(path)
        assert_close(loaded.weights, model.weights)
        assert int(loaded.optimizer.iterations.numpy()) == 0
    model.save_weights(path := str(tmp_path / ("only.weights.h5" if is_keras_3 else "only")))
    (resumed := make_compiled_model()).load_weights(path)
    assert_close(resumed.weights, model.weights)
    resumed.train_on_batch(*data)
    loaded.train_on_batch(*data)
    loaded.save_weights(path)  # with a plain optimizer's slots
    resumed.load_weights(path)
    assert_close(resumed.weights, loaded.weights)

    with pytest.raises(ValueError, match=r"Use hvd\.save_checkpoint"):
        tf.train.Checkpoint(optimizer=model.optimizer).write(str(tmp_path / "sharded"))
    (reference_optimizer := make_adam(family)).apply_gradients(
        (w * 1, w) for w in model.trainable_weights
    )
    path = tf.train.Checkpoint(optimizer=reference_optimizer).write(str(tmp_path / "replicated"))
    with pytest.raises(ValueError, match=r"Use hvd\.save_checkpoint"):
        tf.train.Checkpoint(optimizer=make_sharded_optimizer(make_adam(family))).read(path)


@pytest.mark.ranks(2)
def test_load_weights_on_rank_0_resets_moving_averages(tmp_path):
    def fit_model():
        callbacks = [hvd.callbacks.AccumulationCallback()]
        model.fit(*make_examples(hvd.rank(), 0), callbacks=callbacks, verbose=0)

    model, source_model = make_regressor(), make_regressor(seed=1)
    model.compile(
        make_sharded_optimizer(make_momentum(rate=0.0, use_ema=True), 1), "mse", run_eagerly=True
    )
    fit_model()
    if hvd.rank() == 0:
        model.set_weights(source_model.get_weights())
        model.save_weights(path := str(tmp_path / "other.weights.h5"))
        model.load_weights(path)
    fit_model()
    assert_matches_reference(model.weights, source_model.weights)


@pytest.mark.ranks(2)
def test_load_model_partitions_saved_slots(tmp_path):
    def train_model(model, optimizer, data):
        if optimizer:
            model.compile(optimizer, "mse", run_eagerly=True)
        model.train_on_batch(*data)
        return model

    rank_batches = [make_examples(rank, 1) for rank in range(2)]
    keras = get_keras(DEFAULT_FAMILY)
    reference_model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")]
    )
    train_model(reference_model, make_adam(), make_examples(0, 0)).save(tmp_path / "model.keras")
    loaded = hvd.load_model(tmp_path / "model.keras", 1, shard_update=True)
    expected = train_model(reference_model, None, concatenate_batches(rank_batches))
    assert_matches_reference(
        train_model(loaded, None, rank_batches[hvd.rank()]).weights, expected.weights
    )


@pytest.mark.ranks(1)
def test_unsupported_sharding_configurations_are_rejected(tmp_path):
    built_optimizer, model = make_adam(), make_regressor()
    built_optimizer.build(model.trainable_weights)
    with pytest.raises(ValueError, match="shard_update needs an optimizer that has no slots"):
        make_sharded_optimizer(built_optimizer)
    with tf.Graph().as_default(), pytest.raises(ValueError, match=r"shard_update .* Session"):
        make_sharded_optimizer(make_adam("v1"))
    model.compile(make_sharded_optimizer(make_adam()), "mse")
    callbacks = [hvd.callbacks.AccumulationCallback()]
    callbacks.append(get_keras(DEFAULT_FAMILY).callbacks.BackupAndRestore(str(tmp_path)))
    with pytest.raises(ValueError, match="would lose the slots under shard_update"):
        model.fit(*make_examples(0, 0), callbacks=callbacks, verbose=0)
