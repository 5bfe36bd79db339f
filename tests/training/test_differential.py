"""Differential tests: distributed programs match builtin Keras on the global batch.

HVD_ACCUM_TEST_SEEDS=100:200 runs that range of seeds instead of the default one.
"""

import csv

import numpy as np
import programs
import pytest
from jobs import get_seeds
from oracle import KERAS_VERSIONS, assert_same_on_all_ranks, merge_duplicate_rows

import hvd_accum as hvd

DEFAULT_SEED_COUNT = 12
SEEDS = get_seeds(DEFAULT_SEED_COUNT)
CLASS_WEIGHTS = np.float32([0.5, 2.0, 1.5])


def run_program(
    program, model, output_directory, training, validation, callbacks, class_weight=None, **sizes
):
    """Fit and evaluate `model`, and return its weights, predictions, logs and files by name."""
    history = model.fit(
        **dict(zip(("x", "y", "sample_weight"), training)),
        validation_data=validation if validation[1:] else validation[0],
        class_weight=class_weight,
        epochs=programs.EPOCH_COUNT,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
        **sizes,
    ).history
    scores = model.evaluate(
        **dict(zip(("x", "y", "sample_weight"), validation)),
        callbacks=[c for c in callbacks if isinstance(c, hvd.callbacks.AccumulationCallback)],
        return_dict=True,
        verbose=0,
        **sizes,
    )
    results = {f"weight {i}": weight for i, weight in enumerate(model.get_weights())}
    results["updates"] = model.optimizer.iterations.numpy()
    predicted = model(programs.make_examples(program, 0, 5)[0])
    results["predictions"] = list(predicted.values()) if isinstance(predicted, dict) else predicted
    results |= {f"evaluate {name}": value for name, value in scores.items()}
    # The learning rate is logged only on the ranks that run the callback which sets it.
    results |= {f"history {k}": v for k, v in history.items() if k not in ("lr", "learning_rate")}
    with open(output_directory / "log.csv") as file:
        header, *rows = csv.reader(file)
    results |= {f"csv {name}": np.float64(column) for name, column in zip(header, zip(*rows))}
    model.load_weights(str(output_directory / "best.weights.h5"))
    results |= {f"best {i}": weight for i, weight in enumerate(model.get_weights())}
    return {name: np.asarray(value) for name, value in results.items()}


def run_reference(program, output_directory):
    ranks = range(hvd.size())
    shards = [programs.make_shard(program, rank, len(ranks)) for rank in ranks]
    windows = [
        programs.concatenate_batches(
            [batch for shard in shards for batch in shard[start : start + program.k]]
        )
        for start in range(0, max(map(len, shards)), program.k)
    ]
    if program.weights == "class":
        windows = [(x, y, CLASS_WEIGHTS[programs.get_class_indices(y)]) for x, y in windows]
    validation_batches = [
        batch for rank in ranks for batch in programs.make_shard(program, rank, len(ranks), True)
    ]
    model = programs.make_model(program, seed=0)
    model.compile(
        programs.make_optimizer(program),
        run_eagerly=True,
        **programs.make_compile_arguments(program),
    )
    # Some builtin optimizers mishandle duplicate indices in a sparse gradient.
    apply_gradients = model.optimizer.apply_gradients
    vars(model.optimizer)["apply_gradients"] = lambda pairs, **kwargs: apply_gradients(
        merge_duplicate_rows(pairs), **kwargs
    )
    data = [
        (programs.make_sequence(program, batches),) for batches in (windows, validation_batches)
    ]
    return run_program(
        program,
        model,
        output_directory,
        *data,
        programs.make_builtin_callbacks(program, output_directory),
    )


def run_distributed(program, output_directory):
    model = programs.make_model(program, seed=hvd.rank())
    model.compile(
        hvd.DistributedOptimizer(programs.make_optimizer(program), aggregation_frequency=program.k),
        jit_compile=program.mode == "xla",
        run_eagerly=program.mode == "eager",
        steps_per_execution=program.steps_per_execution,
        **programs.make_compile_arguments(program),
    )
    has_builtin_callbacks = program.callbacks_on == "all" or hvd.rank() == 0
    callbacks = (
        programs.make_builtin_callbacks(program, output_directory) if has_builtin_callbacks else []
    )
    callbacks.insert(program.seed % 4, hvd.callbacks.AccumulationCallback())
    data = [
        programs.make_data_arguments(
            program, programs.make_shard(program, hvd.rank(), hvd.size(), is_validation)
        )
        for is_validation in (False, True)
    ]
    sizes = {"batch_size": programs.BATCH_SIZE} if program.feed in ("arrays", "dicts") else {}
    class_weight = dict(enumerate(CLASS_WEIGHTS.tolist())) if program.weights == "class" else None
    return run_program(program, model, output_directory, *data, callbacks, class_weight, **sizes)


def depends_on_batching(name, program):
    """Return whether Keras logs `name` as a mean of batch losses, whatever their sizes."""
    if (
        name.endswith(("one_loss", "two_loss"))
        and program.family == "keras3"
        and program.mode != "eager"
    ):
        return True
    is_training_loss = name.endswith("loss") and "val_" not in name and "evaluate" not in name
    return is_training_loss and (program.loss == "sum" or program.model == "masked")


def assert_program_matches_reference(seed, shared_path, tmp_path):
    print(program := programs.generate_program(seed))
    actual = run_distributed(program, shared_path)
    assert_same_on_all_ranks([actual[name] for name in sorted(actual)])
    if hvd.rank() > 0:
        return
    (output_directory := tmp_path / "reference").mkdir()
    expected = run_reference(program, output_directory)
    assert actual.keys() == expected.keys(), program
    for name, value in expected.items():
        if not depends_on_batching(name, program):
            np.testing.assert_allclose(
                actual[name], value, 1e-4, 1e-5, err_msg=f"{name} of {program}"
            )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % 4])
@pytest.mark.slow
def test_two_ranks_match_reference(seed, shared_path, tmp_path):
    assert_program_matches_reference(seed, shared_path, tmp_path)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("seed", [seed for seed in SEEDS if not seed % 4])
@pytest.mark.slow
def test_three_ranks_match_reference(seed, shared_path, tmp_path):
    assert_program_matches_reference(seed, shared_path, tmp_path)


def test_default_seeds_cover_all_options():
    generated = [vars(programs.generate_program(seed)) for seed in range(DEFAULT_SEED_COUNT)]
    for name, options in programs.OPTIONS.items():
        missing = set(options) - {program[name] for program in generated}
        assert missing <= (set() if "keras3" in KERAS_VERSIONS else {"one empty"}), name
