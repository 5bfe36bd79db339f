"""`hvd.shard` on the datasets of Hugging Face, Grain, h5py and PyTorch."""

import importlib.util

import h5py
import numpy as np
import pytest
import tensorflow as tf
from jobs import launch_job, write_script
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    make_compiled_model,
    make_problem,
)
from tensorflow import keras

import hvd_accum as hvd


def make_hugging_face_dataset(**columns):
    datasets, pyarrow = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
    # `Dataset.from_dict` of datasets 5.3 fails with pyarrow 27.
    return datasets.Dataset(pyarrow.table(columns), fingerprint="test")


def make_hugging_face_source(x, y, directory):
    return make_hugging_face_dataset(x=x.tolist(), y=y.tolist())


def make_grain_source(x, y, directory):
    grain = pytest.importorskip("grain")
    return grain.MapDataset.range(len(x)).map(lambda index: {"x": x[index], "y": y[index]})


def make_hdf5_source(x, y, directory):
    if not (path := directory / "data.h5").exists():
        with h5py.File(path, "w") as file:
            file.update(x=x, y=y)
    return dict(h5py.File(path))


def make_torch_source(x, y, directory):
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.StackDataset(x=torch.tensor(x[::-1].copy()), y=y[::-1])
    return torch.utils.data.Subset(dataset, range(len(x))[::-1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "make_source",
    [make_hugging_face_source, make_grain_source, make_hdf5_source, make_torch_source],
    ids=["hugging-face", "grain", "hdf5", "torch"],
)
def test_fit_resumes_in_worker_and_matches_reference(make_source, tmp_path, shared_path):
    x, y = make_problem(21)

    def fit_model(worker_count, failing_batch):
        data = hvd.shard(
            make_source(x, y, tmp_path),
            global_batch_size=8,
            micro_batch_size=2,
            shuffle=True,
            seed=5,
            map=lambda example: (example["x"], example["y"]),
            worker_count=worker_count,
        )
        model = make_compiled_model(data)
        failing_callback = keras.callbacks.LambdaCallback(
            on_batch_begin=lambda batch, logs: 1 / (batch - failing_batch)
        )
        backup = hvd.callbacks.BackupAndRestore(shared_path / "backup", save_freq=2)
        model.fit(data, epochs=2, callbacks=[failing_callback, backup], verbose=0)
        return model, data

    with pytest.raises(ZeroDivisionError):
        fit_model(worker_count=None, failing_batch=3)
    model, data = fit_model(worker_count=1, failing_batch=-1)
    assert_weights_close(model.get_weights(), fit_sharded_reference(21, 8, 2, seed=5)[0])
    np.testing.assert_allclose(model.predict(data, verbose=0), model(x), atol=1e-6)


@pytest.mark.ranks(2)
def test_hugging_face_tokens_of_variable_length_are_padded_per_batch(shared_path):
    datasets = pytest.importorskip("datasets")
    if hvd.rank() == 0:
        tokens = [list(range(1, index + 2)) for index in range(4)]
        make_hugging_face_dataset(tokens=tokens, text=list("abcd")).save_to_disk(shared_path)
    hvd.barrier()
    data = hvd.shard(
        datasets.load_from_disk(shared_path),
        global_batch_size=4,
        micro_batch_size=2,
        map=lambda row: (tf.RaggedTensor.from_tensor(row["tokens"][None]), row["text"]),
    )
    ((tokens, texts),) = data.map(lambda tokens, texts: (tokens.to_tensor()[:, 0], texts))
    expected_tokens = [[[1, 0, 0], [1, 2, 3]], [[1, 2, 0, 0], [1, 2, 3, 4]]]
    assert tokens.numpy().tolist() == expected_tokens[hvd.rank()]
    assert texts.numpy().tolist() == [[b"a", b"c"], [b"b", b"d"]][hvd.rank()]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_script_may_import_torch_before_tensorflow(tmp_path):
    """The tests above import TensorFlow first."""
    script = """
        import torch
        import numpy as np
        from tensorflow import keras
        import hvd_accum as hvd

        class NoisyDataset(torch.utils.data.Dataset):
            generator = torch.Generator().manual_seed(0)

            def __len__(self):
                return 8

            def __getitem__(self, index):
                return torch.cat([torch.rand(1), torch.rand(1, generator=self.generator)]), 1.0

        torch.manual_seed(0)
        hvd.init()
        data = hvd.shard(NoisyDataset(), 4, 1)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), data.aggregation_frequency)
        model.compile(optimizer, "mse")
        model.fit(data, verbose=0)
        draws = hvd.allgather_object([x.numpy() for _ in range(2) for x, _ in data])
        print("result:", optimizer.stats()["updates"], len(np.unique(draws)))
    """
    job = launch_job(2, write_script(tmp_path, script))
    assert job.status == 0 and job.output.count("result: 2 32") == 2, job.output
    assert "in one thread" not in job.output
