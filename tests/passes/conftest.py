import pytest
import torch
from functorch.compile import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch.fx import Node

from hotloop.passes.fusion import FusionPass


def format_graph(graph):
    """Return one line per call. Inputs are numbered by first use, as torch reorders them."""
    names = {}

    def format_argument(argument):
        if isinstance(argument, Node):
            input_count = sum(node.op == "placeholder" for node in names)
            return names.setdefault(argument, f"in{input_count}")
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(format_argument, argument))}]"
        return str(argument)

    lines = []
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        arguments = [format_argument(argument) for argument in node.args]
        for name, value in node.kwargs.items():
            if value is not None and not name.startswith("_"):
                arguments.append(f"{name}={format_argument(value)}")
        names[node] = f"t{len(lines)}"
        op_name = node.target.__name__.split(".")[0]
        lines.append(f"{names[node]} = {op_name}({', '.join(arguments)})")
    return "\n".join(lines)


@pytest.fixture
def run_fusion_pass():
    """`run_fusion_pass(function, *args)` returns the fused graph as text, and that graph's output.

    Inductor stops after the pass and the graph runs eagerly, which avoids compiling C++.
    """

    def run_pass(function, *args, **pass_options):
        graph_texts = []

        def inner_compile(module, example_inputs, **_):
            view_to_reshape(module)
            with V.set_fake_mode(detect_fake_mode(example_inputs)):
                FusionPass(**pass_options)(module.graph)
            module.graph.lint()
            module.recompile()
            graph_texts.append(format_graph(module.graph))
            return make_boxed_func(module.forward)

        def backend(module, example_inputs):
            return compile_fx(module, example_inputs, inner_compile)

        torch.compiler.reset()
        with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
            output = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args)
        return graph_texts[0], output

    return run_pass
