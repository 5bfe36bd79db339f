"""Tests of `stats()`, TensorBoard summaries, the timeline, slowest-rank detection and `pick_k`."""

import itertools
import json
import logging
import time

import pytest
import tensorflow as tf
from models import make_dataset, make_examples, make_regressor
from oracle import Net, make_adam, make_batch, make_step_function
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hvd_accum as hvd
from hvd_accum.tuning.throughput_model import Advice

pytestmark = pytest.mark.slow


def fit_model(*callbacks, batch_count=6, epochs=2, flush="epoch"):
    model = make_regressor()
    model.compile(hvd.DistributedOptimizer(make_adam(), 2), "mse")
    data = make_dataset([make_examples(hvd.rank(), step) for step in range(batch_count)])
    model.fit(
        data,
        epochs=epochs,
        callbacks=[*callbacks, hvd.callbacks.AccumulationCallback(flush)],
        verbose=0,
    )
    return model.optimizer


@pytest.mark.ranks(2)
def test_stats_report_slowest_rank(warnings_logged):
    net, optimizer = Net(sparse=False), hvd.DistributedOptimizer(make_adam(), 2)
    for index in range(11):
        if hvd.rank() == 1 and index > 1:
            time.sleep(0.35)
        optimizer.apply_gradients(net.compute_gradients(make_batch(hvd.rank(), index)))
    stats = optimizer.stats()
    counts = {"micro_steps": 11, "pending": 1, "updates": 5, "skipped": 0, "reductions_saved": 5}
    assert stats.items() >= {**counts, "bytes_sent": 5 * 58 * 4, "slowest_rank": 1}.items()
    assert stats["compute_seconds" if hvd.rank() else "wait_seconds"] > 2
    assert stats["reduce_seconds"] > 0
    expected_prefixes = ["rank 1 is the slowest"] if hvd.rank() == 0 else []
    assert [line[:21] for line in warnings_logged] == expected_prefixes


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_compute_seconds_exclude_time_after_flush(mode):
    variable, optimizer = tf.Variable(1.0), hvd.DistributedOptimizer(make_adam(), 2)
    step = make_step_function(
        mode, lambda: optimizer.apply_gradients([(variable + hvd.rank(), variable)])
    )
    for _ in range(3):
        step()
    optimizer.flush()
    initial_seconds, start_time = optimizer.stats()["compute_seconds"], time.perf_counter()
    time.sleep(0.3)
    for _ in range(4):
        step()
    compute_seconds = optimizer.stats()["compute_seconds"] - initial_seconds
    assert 0 < compute_seconds < time.perf_counter() - start_time - 0.3


@pytest.mark.ranks(2)
def test_rank_0_writes_tensorboard_stats_and_timeline(tmp_path):
    hvd.start_timeline(tmp_path / "trace.json")
    fit_model(hvd.callbacks.TensorBoardStats(tmp_path))
    hvd.stop_timeline()
    if hvd.rank():
        assert not list(tmp_path.iterdir())
        return
    events = EventAccumulator(str(tmp_path / "rank0")).Reload().Tensors("hvd_accum/micro_steps")
    assert [(e.step, tf.make_ndarray(e.tensor_proto)) for e in events] == [(3, 6), (6, 12)]
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in trace if e["ph"] == "M"] == ["rank 0", "rank 1"]
    for process in (1, 2):
        spans = [e for e in trace if e["ph"] == "X" and e["pid"] == process]
        assert sum(span["name"] == "reduce" for span in spans) == 6
        assert {span["name"] for span in spans} >= {"compute", "wait", "update"}
        assert all(span["dur"] >= 0 and span["ts"] >= 0 for span in spans)
        for first, second in itertools.pairwise(sorted(spans, key=lambda span: span["tid"])):
            assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"]


def test_advice_recommends_smallest_k_reaching_90_percent():
    advice = Advice(
        micro_step=0.1, communication=0.3, update=0.05, compressed={"int8": 0.1}, batch=64
    )
    assert (advice.ceiling, advice.recommended) == (640, 32)
    assert advice.predict(31).examples_per_second < 576 <= advice.predict(32).examples_per_second
    _, throughput, communication, effective_batch, savings = advice.predict(2)
    expected = (128 / 0.55, 0.3 / 0.55, 128, 0.2 / 0.55)
    assert (throughput, communication, effective_batch, savings["int8"]) == pytest.approx(expected)
    report = str(Advice(0.1, 0.3, 0.05, {"int8": 0.1, "fp16": 0.5}, 64, k=2))
    assert "At your K=2, compression int8 would train 1.6 times as fast." in report
    assert "sync_every=50 would train 2.1 times as fast" in report
    assert "fp16 would give no speedup" in report
    assert "Maximum throughput is 640.0 examples/s" in report


@pytest.mark.ranks(2)
def test_balanced_job_reports_no_slowest_rank():
    weight, optimizer = tf.Variable([0.0]), hvd.DistributedOptimizer(make_adam(), 1)
    for _ in range(4):
        time.sleep(0.2 + 0.005 * hvd.rank())
        optimizer.apply_gradients([([1.0 + hvd.rank()], weight)])
    assert optimizer.stats()["slowest_rank"] is None


@pytest.mark.ranks(2)
def test_pick_k_callback_reports_advice_without_changing_k(tmp_path, capsys):
    callback = hvd.callbacks.PickK(batch_size=4, windows=3, plot=tmp_path / "k.png")
    assert fit_model(callback).aggregation_frequency == 2
    assert hvd.allgather_object(callback.advice) == [callback.advice] * 2
    assert callback.advice.predict(3).effective_batch == 24
    assert set(callback.advice.compressed) == {"fp16", "bf16", "int8", "low_rank(4)"}
    assert ("effective batch" in capsys.readouterr().out) == (hvd.rank() == 0)
    assert (tmp_path / "k.png").exists() == (hvd.rank() == 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("batch_count", [1, 2], ids=["windows-span-epochs", "one-window"])
def test_pick_k_excludes_time_between_epochs(batch_count):
    callback = hvd.callbacks.PickK(batch_size=4, windows=1)
    delay_callback = tf.keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(0.15))
    fit_model(
        callback, delay_callback, batch_count=batch_count, epochs=6 // batch_count, flush="train"
    )
    assert callback.advice.micro_step < 0.06


@pytest.mark.ranks(2)
@pytest.mark.parametrize("k", [1, 3])
def test_pick_k_separates_micro_step_time_from_update_time(k):
    def sleep_in_op():
        time.sleep(0.3)
        return 0

    def delay_gradients(pairs):
        with tf.control_dependencies([tf.numpy_function(sleep_in_op, [], tf.int64)]):
            return [(tf.identity(gradient), variable) for gradient, variable in pairs]

    net = Net(sparse=False)
    optimizer = hvd.DistributedOptimizer(make_adam(), k, transform=delay_gradients)

    def run_step():
        optimizer.apply_gradients(net.compute_gradients(make_batch(hvd.rank(), 0)))

    step = make_step_function("function", run_step)

    def run_delayed_step():
        time.sleep(0.05)
        step()

    advice = hvd.pick_k(optimizer, run_delayed_step, batch_size=4, windows=1)
    assert 0.05 <= advice.micro_step < 0.3 <= advice.update


@pytest.mark.ranks(1)
def test_logger_has_named_level():
    assert logging.getLevelName(logging.getLogger("hvd_accum").level) in ("NOTICE", "INFO", "DEBUG")
