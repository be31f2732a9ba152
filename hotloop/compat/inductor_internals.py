"""Private APIs of Inductor, Dynamo and FX. torch has no public interface for custom passes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._guards import detect_fake_mode
from torch._inductor import config, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import CallFunction, KeywordArg, PatternExpr
from torch.fx import GraphModule, Node

__all__ = ["CallFunction", "CustomGraphPass", "KeywordArg", "PatternExpr", "list_mode_options"]

CUSTOM_PASS_OPTION = "post_grad_custom_pre_pass"
# Wraps a mutating op in a functional graph. It returns the op's result, then the updated tensors.
AUTO_FUNCTIONALIZED = torch.ops.higher_order.auto_functionalized_v2


def compile_with_inductor(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any]
) -> Any:
    from torch._inductor.compile_fx import compile_fx  # slow to import

    return compile_fx(module, example_inputs, config_patches=options)


def reset_cuda_graph_trees() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def get_global_custom_pass() -> Any:
    return getattr(config, CUSTOM_PASS_OPTION)


def get_inductor_counters() -> Counter[str]:
    """Inductor stores changes to these with a cached graph, and applies them again on a hit."""
    return counters["inductor"]


def get_example_outputs(module: GraphModule) -> list[Any]:
    """Return the fake values of the outputs of a graph that Dynamo traced."""
    return [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]


def get_argument_defaults(op: Any) -> dict[str, Any]:
    """Return the arguments of `op` in schema order. The value is None for a required one."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def get_fake_mode(fake_values: Sequence[Tensor]) -> Any:
    return detect_fake_mode(fake_values)


def require_exact_input_strides(node: Node, fake_args: Any, fake_kwargs: Any) -> None:
    """Without this metadata, Inductor may pass a custom op its inputs in any layout."""
    node.meta["eager_input_vals"] = fake_args, fake_kwargs


def get_size_hint(size: int | torch.SymInt) -> Any:
    """Return the value of `size` in the traced call, or None if data-dependent. Adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def match_pattern(pattern: Any, node: Node) -> Any:
    """Return the match of `pattern` that ends at `node`, with `.nodes` and `.kwargs`, or None."""
    if node.op != "call_function" or node.target not in pattern.fns:
        return None
    return pattern.match(node) or None
