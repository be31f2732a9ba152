"""Mixture-of-experts layers. With several ranks, the routed experts are expert-parallel."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hotloop import ops
from hotloop.config_reader import JsonConfigReader
from hotloop.fake_impls.experts import MAX_EXPERTS, MAX_TOP_K
from hotloop.models.batch import Batch
from hotloop.models.layers import MLP, LayerBuilder, RMSNorm
from hotloop.quantization import LinearWeights, QuantMethod, WeightLoader
from hotloop.quantization.weight_loader import discard_tensor

MAX_TOTAL_EXPERTS = 2**18  # in all layers together

# The checkpoint name of each grouped GEMM's fused tensor, and the projections that it merges.
_FUSED_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The routing fields are the arguments of `ops.route_experts`."""

    expert_count: int
    intermediate_size: int  # of one routed expert
    top_k: int
    renormalize: bool = False
    routed_scale: float = 1.0
    group_count: int = 1
    top_group_count: int = 1


def parse_moe_config(
    reader: JsonConfigReader, expert_count_key: str, layer_count: int
) -> MoEConfig:
    """Parse the sizes of `layer_count` MoE layers. The routing fields keep their defaults."""
    expert_count = reader.get_int(expert_count_key, maximum=MAX_EXPERTS)
    if expert_count * layer_count > MAX_TOTAL_EXPERTS:
        reason = (
            f"the {layer_count} MoE layers must have at most {MAX_TOTAL_EXPERTS} experts in all"
        )
        reader.raise_unsupported(expert_count_key, reason)
    return MoEConfig(
        expert_count=expert_count,
        intermediate_size=reader.get_int("moe_intermediate_size"),
        top_k=reader.get_int("num_experts_per_tok", maximum=min(expert_count, MAX_TOP_K)),
    )


def _get_expert_methods(builder: LayerBuilder, name: str) -> tuple[QuantMethod, QuantMethod]:
    """Return the methods of one expert's two GEMMs.

    `input_values` is cleared, because a grouped GEMM stores those values per expert.
    """
    gate = builder.get_quant_method(f"{name}.gate_proj")
    if gate != builder.get_quant_method(f"{name}.up_proj"):
        raise ValueError(f"{name}.gate_proj and up_proj must have the same quantization")
    down = builder.get_quant_method(f"{name}.down_proj")
    return dataclasses.replace(gate, input_values=()), dataclasses.replace(down, input_values=())


class GroupedLinear(LinearWeights):
    """One grouped GEMM, with a matrix per expert."""

    def forward(
        self, x: Tensor, expert_ids: Tensor, norm: RMSNorm | None = None, gated: bool = False
    ) -> Tensor:
        return self.quant_method.apply_experts(self, x, expert_ids, norm, gated)


class ExpertGroup(nn.Module):
    """The experts `expert_ids` of one layer, which have equal quantization methods."""

    expert_map: Tensor | None

    def __init__(
        self, builder: LayerBuilder, name: str, config: MoEConfig, expert_ids: Sequence[int]
    ) -> None:
        super().__init__()
        hidden_size = builder.config.hidden_size

        def create_grouped_linear(
            method: QuantMethod, fused_name: str, input_size: int, output_size: int
        ) -> GroupedLinear:
            projections = [
                [
                    builder.replicate_projection(f"{name}.{expert_id}.{suffix}", output_size)
                    for suffix in _FUSED_PROJECTIONS[fused_name]
                ]
                for expert_id in expert_ids
            ]
            dtype = builder.config.dtype
            return GroupedLinear(method, dtype, projections, input_size, has_experts=True)

        gate_up_method, down_method = _get_expert_methods(builder, f"{name}.{expert_ids[0]}")
        self.gate_up = create_grouped_linear(
            gate_up_method, "gate_up_proj", hidden_size, config.intermediate_size
        )
        self.down = create_grouped_linear(
            down_method, "down_proj", config.intermediate_size, hidden_size
        )
        expert_map = None
        if len(expert_ids) < config.expert_count:
            # Maps an expert id to its index in this group, or to -1. The extra last entry serves
            # padding tokens, whose id is -1.
            indices = {expert_id: index for index, expert_id in enumerate(expert_ids)}
            expert_map = torch.tensor([indices.get(i, -1) for i in range(config.expert_count + 1)])
        self.register_buffer("expert_map", expert_map, persistent=False)

    def forward(self, hidden: Tensor, expert_ids: Tensor, norm: RMSNorm | None) -> Tensor:
        if self.expert_map is not None:
            expert_ids = self.expert_map[expert_ids]
        return self.down(self.gate_up(hidden, expert_ids, norm, gated=True), expert_ids)


class MixtureOfExperts(nn.Module):
    """A router and its experts. The output of `shared_experts` is added for every token."""

    def __init__(
        self, builder: LayerBuilder, name: str, config: MoEConfig, shared_experts: MLP | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.experts_name = f"{name}.experts"
        self.router = builder.create_linear(
            builder.config.hidden_size,
            builder.replicate_projection(f"{name}.gate", config.expert_count),
            skip_quantization=True,
        )
        self.shared_experts = shared_experts
        local_ids = builder.tp_group.get_shard_range(config.expert_count)
        ids_by_group: dict[tuple[bool, tuple[QuantMethod, QuantMethod]], list[int]] = {}
        for expert_id in range(config.expert_count):
            methods = _get_expert_methods(builder, f"{self.experts_name}.{expert_id}")
            ids_by_group.setdefault((expert_id in local_ids, methods), []).append(expert_id)
        self.local_groups = nn.ModuleList()
        # Other ranks' experts, on the meta device, so that all ranks reject the same tensors.
        self._remote_groups: list[ExpertGroup] = []
        for (is_local, _), expert_ids in ids_by_group.items():
            if is_local:
                self.local_groups.append(
                    ExpertGroup(builder, self.experts_name, config, expert_ids)
                )
            else:
                with torch.device("meta"):
                    group = ExpertGroup(builder, self.experts_name, config, expert_ids)
                self._remote_groups.append(group)

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        config = self.config
        routing_weights, expert_ids = ops.route_experts(
            self.router.quant_method.apply_router(self.router, hidden, norm),
            config.top_k,
            slots=batch.slots,
            scale=config.routed_scale,
            renormalize=config.renormalize,
            groups=config.group_count,
            top_groups=config.top_group_count,
        )
        # The shared experts run after the routing, so that the routed experts' weight loads can
        # overlap them.
        output = residual
        if self.shared_experts is not None:
            output = self.shared_experts(hidden, batch, norm, residual)
        for group in self.local_groups:
            output = ops.combine_experts(group(hidden, expert_ids, norm), routing_weights, output)
        return torch.zeros_like(hidden) if output is None else output

    def create_weight_loaders(self) -> Iterator[tuple[str, WeightLoader]]:
        """Yield the loaders of the fused tensors, and those of other ranks' experts."""
        yield from self._create_fused_loaders()
        for group in self._remote_groups:
            # Names that share a loader must still share one after `write` is replaced.
            replacements: dict[WeightLoader, WeightLoader] = {}
            for linear in group.gate_up, group.down:
                for name, loader in linear.create_weight_loaders():
                    if loader not in replacements:
                        replacements[loader] = dataclasses.replace(loader, write=discard_tensor)
                    yield name, replacements[loader]

    def _create_fused_loaders(self) -> Iterator[tuple[str, WeightLoader]]:
        """transformers holds all experts in two tensors, and some checkpoints store those."""
        expert_count = self.config.expert_count
        intermediate_size = self.config.intermediate_size
        hidden_size = self.router.input_size
        shapes = dict(
            gate_up_proj=(expert_count, 2 * intermediate_size, hidden_size),
            down_proj=(expert_count, hidden_size, intermediate_size),
        )
        for fused_name, shape in shapes.items():
            component_names = tuple(
                f"{self.experts_name}.{expert_id}.{suffix}.weight"
                for expert_id in range(expert_count)
                for suffix in _FUSED_PROJECTIONS[fused_name]
            )
            loader = WeightLoader(
                shape, discard_tensor, optional=True, component_names=component_names
            )
            yield f"{self.experts_name}.{fused_name}", loader
