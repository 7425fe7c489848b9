"""Choose which blocks to compile together: those that the busiest edges join, up to a limit of size."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from harness.emulator.code import KnownBlock, KnownEdge

# LLVM's time grows faster than a function's size, and going from one unit to another costs little.
_MOST_INSTRUCTIONS = 700


@dataclass(eq=False)
class HotBlocks:
    blocks: list[KnownBlock]
    size: int  # in instructions
    edges: dict[KnownEdge, int] = field(default_factory=dict)  # between its blocks, with how often each has run
    entries: dict[KnownBlock, None] = field(default_factory=dict)  # the blocks that are reached from outside


def regions(counts: Mapping[KnownEdge, int], blocks: Collection[KnownBlock]) -> list[HotBlocks]:
    """Divide `blocks` into regions. `counts` says how often each edge has run."""
    region_of = {block: HotBlocks([block], len(block.instructions)) for block in blocks}
    # Functions are put together first, so that a full region leaves whole callees out, and not scattered branches.
    for edge in sorted(counts, key=lambda edge: (_is_call_or_return(edge), -counts[edge])):
        first, second = region_of.get(edge.before), region_of.get(edge.block)
        if not (first and second) or first is second or edge.before.record.mode != edge.block.record.mode:
            continue
        if first.size + second.size <= _MOST_INSTRUCTIONS:
            first.blocks += second.blocks
            first.size += second.size
            region_of.update(dict.fromkeys(second.blocks, first))
    for edge, count in counts.items():
        if region := region_of.get(edge.block):
            if region is region_of.get(edge.before):
                region.edges[edge] = count
            else:
                region.entries[edge.block] = None
    return list(dict.fromkeys(region_of.values()))


def _is_call_or_return(edge: KnownEdge) -> bool:
    last = edge.before.instructions[-1] if edge.taken and edge.before.instructions else None
    return last is not None and (last.name == "bl" or (last.target is None and last.table is None))
