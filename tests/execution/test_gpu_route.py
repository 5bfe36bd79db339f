"""Tests of GPU kernels, device placement and GPU pinning that run without a GPU."""

import pytest
import tensorflow as tf
from gpu_kernels import has_gpu_kernel
from jobs import launch_job, write_script
from oracle import DEFAULT_FAMILY, Net, get_optimizer_module, make_batch

import hvd_accum as hvd

#: The device that simulates the GPU. The host is CPU:0.
DEVICE = "/device:CPU:1"
CALL_OPS = {"PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf", "Case"}


def trace_micro_step(is_weighted, sparse=True, k=2, **options):
    """Return the `GraphDef` of a micro-step on precomputed gradients."""
    with tf.device(DEVICE):
        net = Net(sparse=sparse)
        pairs = net.compute_gradients(make_batch(0, 0))
    optimizer = hvd.DistributedOptimizer(get_optimizer_module(DEFAULT_FAMILY).SGD(), k, **options)

    @tf.function(autograph=False)
    def run_step():
        with tf.device(DEVICE):
            weight = tf.identity(4.0) if is_weighted else None
            optimizer.apply_gradients([(tf.identity(g), v) for g, v in pairs], weight=weight)

    return run_step.get_concrete_function().graph.as_graph_def()


def list_nodes_with_devices(graph):
    """Return each node with its requested device, or else the device of the enclosing call."""
    functions = {function.signature.name: function for function in graph.library.function}

    def walk_nodes(nodes, outer_device):
        for node in nodes:
            yield node, node.device or outer_device
            for value in node.attr.values():
                for callee in filter(None, (f.name for f in (value.func, *value.list.func))):
                    yield from walk_nodes(functions[callee].node_def, node.device or outer_device)

    return list(walk_nodes(graph.node, DEVICE))


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")
@pytest.mark.ranks(1)
@pytest.mark.parametrize("options", [{}, {"jit_compile": True}], ids=["plain", "compiled"])
def test_ops_outside_host_scope_have_gpu_kernels(options):
    graph = trace_micro_step(True, **options)
    device_nodes = [
        node for node, device in list_nodes_with_devices(graph) if "CPU:0" not in device
    ]
    assert {"EagerPyFunc", "ConcatV2", "ResourceScatterUpdate"} <= {
        node.op for node in device_nodes
    }
    assert [f"{node.op} {node.name}" for node in device_nodes if not has_gpu_kernel(node)] == []


@pytest.mark.ranks(1)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_micro_step_copies_only_weight_to_host_outside_branches(is_weighted):
    nodes = {node.name: node for node in trace_micro_step(is_weighted).node}

    def is_computed_on_device(name):
        node = nodes[name.partition(":")[0]]
        is_int32 = node.attr["T"].type == tf.int32  # TensorFlow keeps those in host memory
        return not ("CPU:0" in node.device or is_int32 or node.op in ("Const", "Placeholder"))

    def get_host_inputs(node):
        if node.op in CALL_OPS:
            return node.input[:1]
        return node.input if "CPU:0" in node.device else []

    sources = {
        name
        for node in nodes.values()
        for name in get_host_inputs(node)
        if not name.startswith("^") and is_computed_on_device(name)
    }
    assert len(sources) == (1 if is_weighted else 0)


@pytest.mark.slow
def test_init_pins_one_gpu_per_rank_and_reports_failures(tmp_path):
    source = """
    import os, pathlib
    import tensorflow as tf
    os.environ["HVD_ACCUM_ENGINE"] = "mpi"
    import hvd_accum as hvd

    gpus, visible, configs = [], [], []
    tf.config.list_physical_devices = lambda kind: gpus
    tf.config.get_visible_devices = lambda kind: visible
    def pin_gpu(gpu, kind):
        visible[:] = [gpu]
    def raise_already_initialized(gpu, kind):
        raise RuntimeError("Visible devices cannot be modified after being initialized")
    session_base = tf.compat.v1.Session.__base__
    session_base.__init__ = lambda session, target, graph, config: configs.append(config)
    session_base.__del__ = lambda session: None

    pathlib.Path.glob = lambda path, pattern: ["/dev/nvidia0"]
    hvd.init()
    hvd.shutdown()

    gpus[:] = visible[:] = "abcd"
    tf.config.set_visible_devices = pin_gpu
    hvd.init()
    tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(log_device_placement=True))
    assert visible == [gpus[hvd.rank()]] and configs[0].log_device_placement
    assert configs[0].gpu_options.visible_device_list == str(hvd.rank())
    hvd.shutdown()
    tf.compat.v1.Session(config=tf.compat.v1.ConfigProto())
    assert not configs[1].gpu_options.visible_device_list

    visible[:] = gpus
    tf.config.set_visible_devices = raise_already_initialized
    hvd.init()
    """
    job = launch_job(2, write_script(tmp_path, source))
    assert job.output.count("has NVIDIA GPUs, but TensorFlow sees none") == 1, job.output
    assert job.status != 0 and "all would share GPU 0. Call hvd.init() first" in job.output
