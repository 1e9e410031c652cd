"""A layout's device meshes."""

from datetime import timedelta

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from minilm.config.layout import Layout


class Meshes:
    """Collective. An axis that is not in use is None.

    The ranks of `data` compute with the same weights, and those of `expert_data` with the same experts.
    Each has a dimension `replica`, `shard` or both.
    """

    def __init__(self, layout: Layout, kind: str, timeout: timedelta | None = None) -> None:
        def grid(**sizes: int) -> DeviceMesh | None:
            # FSDP takes the experts even where expert parallelism has left it nothing to divide.
            kept = {name: size for name, size in sizes.items() if size > 1 or (name == "shard" and layout.shards > 1)}
            if not kept:
                return None
            mesh = init_device_mesh(kind, tuple(kept.values()), mesh_dim_names=tuple(kept))
            if timeout:  # its groups do not inherit the job's
                for group in mesh.get_all_groups():
                    group.set_timeout(timeout)
            return mesh

        tp, cp, ep, pp, shards = layout.tp, layout.cp, layout.ep, layout.pp, layout.shards
        weights = grid(pp=pp, replica=layout.copies // shards, shard=shards, tp=tp)
        experts = (
            grid(pp=pp, replica=layout.copies // max(shards, ep), shard=shards // ep or 1, ep=ep) if ep > 1 else None
        )
        context = grid(others=layout.world_size // (cp * tp), cp=cp, tp=tp) if cp > 1 else None
        self.data, self.expert_data = _part(weights, "replica", "shard"), _part(experts, "replica", "shard")
        self.tp, self.pp = _part(weights, "tp"), _part(weights, "pp")
        self.ep, self.cp = _part(experts, "ep"), _part(context, "cp")


def _part(mesh: DeviceMesh | None, *names: str) -> DeviceMesh | None:
    present = tuple(name for name in names if mesh is not None and name in (mesh.mesh_dim_names or ()))
    return mesh[present] if mesh is not None and present else None
