"""How many elements to fetch, keep and reduce at a time, from the user's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zero3_shim.upstream.engines import users_number

# Large enough to hide a collective's latency, small enough that the few in use at once stay under 256 MB.
GROUP_BYTES = 16 * 2**20
_DEEPSPEED_DEFAULT = 10**9  # of both stage3_max_live_parameters and stage3_max_reuse_distance


@dataclass(frozen=True)
class Limits:
    group: int  # fetched at once; one module's own weights are never split
    ahead: int  # fetched before they are needed
    live: int  # whole at any moment
    kept: int  # kept whole for the backward pass, and for later passes
    live_is_users: bool

    @classmethod
    def read(cls, config: Mapping[str, Any], element_size: int, keeps: bool) -> "Limits":
        live, reuse, prefetch = (
            users_number(config, f"stage3_{key}")
            for key in ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size")
        )
        most = _DEEPSPEED_DEFAULT if live is None else live
        group = min(GROUP_BYTES // element_size, most // 4, most if prefetch is None else prefetch)
        # Stock DeepSpeed keeps what it will reuse within the distance: at the turn to backward, half that many.
        kept = min(most, (_DEEPSPEED_DEFAULT if reuse is None else reuse) // 2) if keeps else 0
        return cls(group, group if prefetch is None else prefetch, most, kept, live is not None)

    @property
    def working(self) -> int:
        """Room for the group in use, the one before it and the next."""
        return min(self.live, 3 * self.group)
