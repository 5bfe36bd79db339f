"""All permanent patches of Keras. A model that does not use hvd_accum behaves as before.

They are applied when the API is imported, since Python binds the method in
`model.fit(hvd.shard(...))` before it evaluates the argument.
"""

import functools
import sys
from types import ModuleType

import tensorflow as tf

from ..compat import keras_call
from ..compat.patches import Method, patch_method
from ..ops import gathered_rows
from ..optimizers import factory, models
from . import batch_norm, random_streams, wrapper


def patch_loaded_keras() -> None:
    """Patch each imported Keras package: `tf.keras` may be either, and a script may use both."""
    patch_method(tf.GradientTape, "gradient", gathered_rows.compute_gradient, is_permanent=True)
    names = {tf.keras.Model.__module__.partition(".")[0], "keras", "tf_keras"}
    for name in sorted(names & sys.modules.keys()):
        _patch_keras(sys.modules[name])


@functools.cache
def _patch_keras(keras: ModuleType) -> None:
    model, normalization = keras.Model, keras.layers.BatchNormalization
    patches: list[tuple[type, str, Method]] = [
        (model, "compile", wrapper.compile_model),
        (model, "fit", wrapper.fit_model),
        (model, "evaluate", wrapper.evaluate_model),
        (model, "predict", wrapper.predict_outputs),
        (model, "make_train_function", wrapper.make_train_function),
        (model, "make_test_function", wrapper.make_test_function),
        (model, keras_call.get_final_logs_method(keras), wrapper.get_final_logs),
        (keras.callbacks.CallbackList, "set_model", keras_call.record_callback_list),
        (keras_call.get_data_handler_class(keras), "__init__", keras_call.record_data_handler),
        (model, "save", models.save_model),
        (model, "save", batch_norm.save_model),
        (model, "save_weights", models.call_without_sharded_optimizer),
        (model, "load_weights", models.load_weights),
        (model, "load_weights", batch_norm.load_weights),
        (model, "__reduce__", models.reduce_model),
        (normalization, "call", batch_norm.call_layer),
        (normalization, "_moments", batch_norm.compute_moments),
    ]
    if hasattr(keras, "ops"):
        scalers = [keras.optimizers.LossScaleOptimizer]
        patches += [(keras.random.SeedGenerator, "next", random_streams.get_next_seed)]
    else:
        module = sys.modules[keras.mixed_precision.LossScaleOptimizer.__module__]
        scalers = [module.LossScaleOptimizer, module.LossScaleOptimizerV3]
        generator = sys.modules[keras.backend.clear_session.__module__].RandomGenerator
        patches += [
            (model, "__deepcopy__", models.deepcopy_model),
            (normalization, "get_config", batch_norm.get_config),
            (generator, "make_legacy_seed", random_streams.make_legacy_seed),
            (generator, "make_seed_for_stateless_op", random_streams.make_stateless_seed),
        ]
    patches += [(scaler, "__init__", factory.initialize_loss_scaler) for scaler in scalers]
    for cls, name, replacement in patches:
        patch_method(cls, name, replacement, is_permanent=True)
