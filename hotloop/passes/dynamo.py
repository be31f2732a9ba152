"""`torch.compile(model, backend="hotloop")`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from hotloop.compat import inductor_internals
from hotloop.compat.inductor_internals import CUSTOM_PASS_OPTION
from hotloop.passes.fusion import NO_SHAPE_PADDING, FusionPass


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Compile with Inductor's `mode` or `options`, fusing layers unless gradients are required."""
    inductor_options = dict(inductor_internals.list_mode_options(mode)) if mode else {}
    for name, value in (options or {}).items():
        inductor_options[name.replace("-", "_")] = value
    if not _requires_grad(module):
        user_passes = inductor_options.get(
            CUSTOM_PASS_OPTION, inductor_internals.get_global_custom_pass()
        )
        if not isinstance(user_passes, list | tuple):
            user_passes = [user_passes] if user_passes else []
        fusion_pass = FusionPass(plain_torch=True, user_passes=tuple(user_passes))
        inductor_options = NO_SHAPE_PADDING | inductor_options | {CUSTOM_PASS_OPTION: fusion_pass}
    return inductor_internals.compile_with_inductor(module, example_inputs, inductor_options)


def _requires_grad(module: GraphModule) -> bool:
    outputs = inductor_internals.get_example_outputs(module)
    return any(isinstance(output, Tensor) and output.requires_grad for output in outputs)


# `torch.compiler.reset()` calls this attribute to free a backend's CUDA graphs.
backend.reset = inductor_internals.reset_cuda_graph_trees  # type: ignore[attr-defined]
