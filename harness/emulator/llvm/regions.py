"""Choose which blocks to compile together: those that the busiest edges join, up to a limit of size."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from harness.emulator.code import KnownBlock, KnownEdge

# LLVM's time grows faster than a function's size, and going from one unit to another costs little.
_MOST_INSTRUCTIONS = 700


@dataclass(eq=False)
class HotBlocks:
    """A region: blocks that would be compiled into one unit."""

    blocks: list[KnownBlock]
    size: int  # in instructions
    edges: dict[KnownEdge, int] = field(default_factory=dict)  # between its blocks, with how often each has run
    entries: dict[KnownBlock, None] = field(default_factory=dict)  # the blocks that are reached from outside, in order


def regions(counts: Mapping[KnownEdge, int], blocks: Collection[KnownBlock]) -> list[HotBlocks]:
    """Divide `blocks` into regions. `counts` says how often each edge has run."""
    region_of = {block: HotBlocks([block], len(block.instructions)) for block in blocks}
    # Functions are put together first, so that a full region leaves whole callees out, and not scattered branches.
    for edge in sorted(counts, key=lambda edge: (_is_call_or_return(edge), -counts[edge])):
        source = region_of.get(edge.before)
        destination = region_of.get(edge.block)
        if source is None or destination is None or source is destination:
            continue
        if edge.before.record.mode == edge.block.record.mode and source.size + destination.size <= _MOST_INSTRUCTIONS:
            source.blocks += destination.blocks
            source.size += destination.size
            region_of.update(dict.fromkeys(destination.blocks, source))
    for edge, count in counts.items():
        if region := region_of.get(edge.block):
            if region is region_of.get(edge.before):
                region.edges[edge] = count
            else:
                region.entries[edge.block] = None
    return list(dict.fromkeys(region_of.values()))


def _is_call_or_return(edge: KnownEdge) -> bool:
    if not (edge.taken and edge.before.instructions):
        return False
    branch = edge.before.instructions[-1]
    return branch.name == "bl" or (branch.target is None and branch.table is None)
