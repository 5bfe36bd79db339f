"""The named lists of cases that `run.py` accepts."""

from case import Case

SUITES = {
    "targets": [
        *map(
            Case, ["transformer", "transformer-half-batch", "mlp", "convnet", "embedding", "tiny"]
        ),
        Case("transformer", k=1),
    ],
    "links": [
        Case("transformer", link="1gbit"),
        *(
            Case(
                "transformer-half-batch",
                link="1gbit",
                horovod_compression=horovod_codec,
                compression=codec,
            )
            for horovod_codec, codec in (("none", "none"), ("fp16", "int8"), ("fp16", "low_rank"))
        ),
        Case(
            "transformer-half-batch",
            link="100mbit",
            horovod_compression="fp16",
            compression="low_rank",
        ),
        Case(
            "transformer-half-batch",
            link="100mbit",
            horovod_compression="fp16",
            compression="int8",
            sync_every=50,
        ),
    ],
    "low-rank": [
        Case(model, link="1gbit", horovod_compression="fp16", compression="low_rank")
        for model in ("transformer", "transformer-half-batch")
    ],
    "interfaces": [
        # Horovod cannot run XLA on a CPU, so "keras3" has those interfaces.
        *(Case("lstm", interface) for interface in ("function", "fit", "eager", "session")),
        *(Case("tiny", interface) for interface in ("fit", "eager", "session")),
    ],
    "keras3": [
        *map(Case, ["mlp", "embedding", "tiny"]),
        *(
            Case("lstm", interface)
            for interface in ("function", "compiled", "fit", "fit-xla", "eager")
        ),
        Case("mobilenet", "fit"),
    ],
    "scaling": [
        *map(Case, ["mlp-x10", "deep", "deep-x10", "embedding-x10"]),
        *(Case(model, "accumulate") for model in ("deep", "deep-x10")),
        Case("mlp", ranks=8),
    ],
}
