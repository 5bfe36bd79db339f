"""The launcher that implements `horovodrun` and `hvd-accum-run`."""
