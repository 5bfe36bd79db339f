"""A lookup of the GPU kernels that TensorFlow registers, which needs no GPU."""

from tensorflow.python.framework import kernels


def has_gpu_kernel(node):
    def satisfies_constraint(constraint):
        value = node.attr[constraint.name]
        return set(value.list.type or [value.type]) <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in ("GPU", "DEFAULT")
        and all(map(satisfies_constraint, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )
