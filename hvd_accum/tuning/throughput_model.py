"""A model that predicts the throughput for each K from the timings of a few windows."""

import importlib.util
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

#: The fraction of the maximum throughput that the recommended K reaches.
_TARGET_FRACTION = 0.9
#: A smaller speedup is reported as none.
_MIN_REPORTED_SPEEDUP = 1.05
#: The value of `sync_every` for which the report estimates a speedup.
_SYNC_EVERY = 50


class Prediction(NamedTuple):
    """The predicted performance at one K."""

    k: int
    #: The total over all ranks.
    examples_per_second: float
    #: The fraction of a window's time that is spent on communication.
    communication_share: float
    #: The number of examples per update, over all ranks.
    effective_batch: int
    #: By compression name, the fraction of a window's time that it saves. Negative if it is slower.
    savings: dict[str, float]


@dataclass(frozen=True)
class Advice:
    """The timings from `pick_k` or `PickK`, and the throughput that they predict for each K.

    A window is modelled as `K * micro_step + communication + update` seconds. `str(advice)` is a
    table of the predictions.

    Args:
        micro_step: The seconds for one forward and backward pass.
        communication: The seconds for one reduction over the ranks.
        update: The seconds for one optimizer update.
        compressed: By compression name, the value of `communication` with that compression.
        batch: The number of examples in one micro-step, over all ranks.
        k: The K at which the timings were measured.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 2), "mse")
        callback = hvd.callbacks.PickK(batch_size=2)
        rows = slice(hvd.rank(), None, hvd.size())
        callbacks = [hvd.callbacks.AccumulationCallback(), callback]
        model.fit(x[rows], y[rows], batch_size=2, callbacks=callbacks, verbose=0)
        print(callback.advice.recommended, callback.advice.predict(8).examples_per_second)
        ```
    """

    micro_step: float
    communication: float
    update: float
    compressed: Mapping[str, float]
    batch: int
    k: int = 1

    @property
    def ceiling(self) -> float:
        """The maximum throughput in examples per second, which is the limit as K grows."""
        return self.batch / self.micro_step

    @property
    def recommended(self) -> int:
        """The smallest K that reaches 90% of the maximum throughput."""
        overhead = self.communication + self.update
        return max(
            1, math.ceil(_TARGET_FRACTION / (1 - _TARGET_FRACTION) * overhead / self.micro_step)
        )

    def predict(self, k: int) -> Prediction:
        """Return the predicted performance with `k` micro-steps per update."""
        window_seconds = k * self.micro_step + self.communication + self.update
        savings = {
            name: (self.communication - seconds) / window_seconds
            for name, seconds in self.compressed.items()
        }
        example_count = k * self.batch
        throughput = example_count / window_seconds
        return Prediction(
            k, throughput, self.communication / window_seconds, example_count, savings
        )

    def list_predictions(self) -> list[Prediction]:
        """Return the predictions for the recommended K, and for powers of two up to beyond it."""
        powers = (2**n for n in range(max(self.recommended.bit_length() + 1, 6)))
        return [self.predict(k) for k in sorted({*powers, self.recommended})]

    def __str__(self) -> str:
        rows = [["K", "effective batch", "examples/s", "of maximum", "time communicating"]]
        for k, throughput, communication, batch, _ in self.list_predictions():
            shares = (f"{share:.0%}" for share in (throughput / self.ceiling, communication))
            rows.append([str(k), str(batch), f"{throughput:.1f}", *shares])
        lines = ["  ".join(c.rjust(max(len(h), 5)) for c, h in zip(row, rows[0])) for row in rows]
        lines += [
            f"Maximum throughput is {self.ceiling:.1f} examples/s (compute-only baseline).",
            f"K={self.recommended} is the smallest K that reaches {_TARGET_FRACTION:.0%} of it.",
        ]
        current = self.predict(self.k)
        savings = {
            "no compression" if name == "none" else f"compression {name}": share
            for name, share in current.savings.items()
        }
        savings[f"sync_every={_SYNC_EVERY}"] = current.communication_share * (1 - 1 / _SYNC_EVERY)
        for name, share in savings.items():
            speedup = 1 / (1 - share)
            effect = (
                f"train {speedup:.1f} times as fast"
                if speedup >= _MIN_REPORTED_SPEEDUP
                else "give no speedup"
            )
            lines.append(f"At your K={self.k}, {name} would {effect}.")
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str]) -> bool:
        """Save a plot of the predicted throughput against K.

        Args:
            path: The image file to write. Its extension selects the format.

        Returns:
            Whether the file was written, which requires matplotlib.
        """
        if not importlib.util.find_spec("matplotlib"):
            return False
        from matplotlib.figure import Figure

        figure, predictions = Figure(layout="tight"), self.list_predictions()
        axes, k_values = figure.subplots(), [p.k for p in predictions]
        axes.plot(
            k_values, [p.examples_per_second for p in predictions], "o-", label="current settings"
        )
        for name in self.compressed:
            throughputs = [p.examples_per_second / (1 - p.savings[name]) for p in predictions]
            axes.plot(k_values, throughputs, ":", label=f"with {name}")
        axes.axhline(self.ceiling, color="gray", label="maximum throughput")
        axes.axvline(self.recommended, color="green", label=f"recommended: K={self.recommended}")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="K", ylabel="examples per second", ylim=(0, None))
        axes.legend()
        figure.savefig(path)
        return True
