"""A custom metric is additive if and only if its update only increments its variables."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import KERAS_VERSIONS, get_keras

from hvd_accum.callbacks.additive_metrics import find_additive_variables

pytestmark = [
    pytest.mark.ranks(1),
    pytest.mark.parametrize("keras", [*map(get_keras, KERAS_VERSIONS)], ids=KERAS_VERSIONS),
]


def make_metric(keras, update_function):
    class CustomMetric(keras.metrics.Metric):
        def __init__(self):
            super().__init__()
            self.total = self.add_weight(name="total", initializer="zeros")
            self.scale = self.add_weight(name="scale", initializer="ones")
            self.batches = []

        def reset_state(self):
            self.total.assign(0.0)

        def result(self):
            return self.total * self.scale

        update_state = update_function

    return CustomMetric()


def add_in_place(self, x):
    self.total.assign_add(tf.reduce_sum(x))


def add_through_alias(self, x):
    total = self.total
    total.assign(tf.reduce_sum(x) + total - 1.0)


def add_scaled_values(self, x):
    self.total.assign_add(tf.reduce_sum(x) * self.scale)


def add_in_loop_and_branch(self, x):
    for value in tf.reshape(x, [-1]):
        if value > 0:
            self.total.assign_add(value)


def add_label_matches(self, y_true, y_pred):
    self.total.assign_add(tf.reduce_sum(tf.cast(y_true == tf.argmax(y_pred, -1), "float32")))


def add_numpy_result(self, x):
    self.total.assign_add(np.median(x.numpy()))


def add_numpy_matches(self, y_true, y_pred):
    self.total.assign_add(float(np.sum(tf.argmax(y_pred, -1).numpy() == y_true.numpy())))


def add_dict_entries(self, y_true, y_pred):
    self.total.assign_add(tf.reduce_sum(y_true["boxes"] * y_pred["scores"]) * self.scale)


def assign_maximum_of_dict_entry(self, x):
    assign_maximum(self, x["scores"])


def assign_minimum_through_numpy(self, x):
    self.total.assign(min(self.total.numpy(), tf.reduce_min(x * 0).numpy()))


def assign_maximum(self, x):
    self.total.assign(tf.maximum(self.total, tf.reduce_max(x)))


def add_if_larger(self, x):
    if tf.reduce_max(x) > self.total:
        self.total.assign_add(1.0)


def assign_last_value(self, x):
    self.total.assign(tf.reduce_sum(x))


def assign_moving_average(self, x):
    self.total.assign(0.9 * self.total + tf.reduce_mean(x))


def add_difference(self, x):
    self.total.assign_add(tf.reduce_mean(x) - self.total)


def subtract_state(self, x):
    self.total.assign(tf.reduce_sum(x) - self.total)


def assign_if_weighted(self, x, sample_weight=None):
    (add_in_place if sample_weight is None else assign_maximum)(self, x)


def append_to_list(self, x):
    self.batches.append(x)
    add_in_place(self, x)


def raise_error(self, x):
    raise ValueError


def test_keras_metric_that_only_increments_is_additive(keras):
    for function in (
        add_in_place,
        add_through_alias,
        add_scaled_values,
        add_in_loop_and_branch,
        add_label_matches,
        add_numpy_result,
        add_numpy_matches,
        add_dict_entries,
    ):
        metric = make_metric(keras, function)
        variables = find_additive_variables(metric) or ()
        assert list(map(id, variables)) == [id(metric.total)], function.__name__
        assert metric.total.numpy() == 0


def test_keras_metric_with_other_updates_is_not_additive(keras):
    for function in (
        assign_maximum,
        assign_maximum_of_dict_entry,
        assign_minimum_through_numpy,
        add_if_larger,
        assign_last_value,
        assign_moving_average,
        add_difference,
        subtract_state,
        assign_if_weighted,
        append_to_list,
        raise_error,
    ):
        metric = make_metric(keras, function)
        assert find_additive_variables(metric) is None, function.__name__
        assert not metric.batches and metric.total.numpy() == 0


def test_keras_metric_subclass_and_wrapper_are_additive(keras):
    class ArgmaxIoU(keras.metrics.MeanIoU):
        def update_state(self, y_true, y_pred, sample_weight=None):
            return super().update_state(y_true, tf.argmax(y_pred, -1), sample_weight)

    class Perplexity(keras.metrics.Metric):
        def __init__(self):
            super().__init__()
            self.mean = keras.metrics.Mean()

        def update_state(self, *args, **kwargs):
            self.mean.update_state(args[0])

        def result(self):
            return tf.exp(self.mean.result())

    assert len(find_additive_variables(ArgmaxIoU(3))) == 1
    assert len(find_additive_variables(Perplexity())) == 2
