"""Loads and stores of the attention kernels: queries, outputs, and tiles of a paged cache.

A tile consists of segments of `config.segment_size` tokens, each within one page. The segments are
interleaved, so that the rows that one thread copies share a segment and one block table lookup.
"""

import triton
import triton.language as tl

from hotloop.ops.overlap import prefetch_bytes

# PTX that converts the even or the odd e4m3 bytes of two 16-bit words to two fp16 values.
_UNPACK_BYTES = (
    "{.reg .b32 t; .reg .b16 even, odd; prmt.b32 t, $1, 0, 0x3120; mov.b32 {even, odd}, t;"
)
_CONVERT_EVEN = tl.constexpr(_UNPACK_BYTES + "cvt.rn.f16x2.e4m3x2 $0, even;}")
_CONVERT_ODD = tl.constexpr(_UNPACK_BYTES + "cvt.rn.f16x2.e4m3x2 $0, odd;}")


@triton.jit
def _get_column_pointers(
    row_pointers, row_mask, layout: tl.constexpr, INDEX: tl.constexpr, IS_CACHE: tl.constexpr
):
    """Return the pointers and the mask of column range `INDEX`, of the cache or of an operand."""
    RANGE: tl.constexpr = layout.load_ranges[INDEX] if IS_CACHE else layout.operand_ranges[INDEX]
    columns = RANGE.start + RANGE.step * tl.arange(0, RANGE.block_size)[None, :]
    mask = row_mask[:, None]
    if RANGE.start + RANGE.step * (RANGE.block_size - 1) >= RANGE.stop:
        mask &= columns < RANGE.stop
    return row_pointers[:, None] + columns, mask


@triton.jit
def load_queries(row_pointers, row_mask, config: tl.constexpr):
    K_LAYOUT: tl.constexpr = config.k_layout
    tiles = ()
    for i in tl.static_range(len(config.k_layout.operand_ranges)):
        pointers, mask = _get_column_pointers(row_pointers, row_mask, K_LAYOUT, i, IS_CACHE=False)
        tiles += (tl.load(pointers, mask, other=0.0),)
    return tiles


@triton.jit
def store_output(row_pointers, row_mask, accumulators, output_scale, config: tl.constexpr):
    V_LAYOUT: tl.constexpr = config.v_layout
    for i in tl.static_range(len(config.v_layout.operand_ranges)):
        pointers, mask = _get_column_pointers(row_pointers, row_mask, V_LAYOUT, i, IS_CACHE=False)
        tl.store(pointers, accumulators[i] * output_scale[:, None], mask)


@triton.jit
def _convert_to_operand(x, layout: tl.constexpr):
    """Convert cached values, which may be FP8 bytes typed as uint8, to the operand dtype."""
    if x.dtype == tl.uint8:
        if layout.float8_format == "e5m2":
            x = x.to(tl.float8e5, bitcast=True)
        elif layout.has_native_e4m3:
            x = x.to(tl.float8e4nv, bitcast=True)
        else:
            # Shifted into the fields of an fp16, the bits represent 1/256 of the e4m3 value.
            magnitude = x.to(tl.uint16) & 0x7F
            bits = tl.where(magnitude == 0x7F, 0x7FFF, magnitude << 7)  # 0x7F is NaN
            bits |= (x.to(tl.uint16) & 0x80) << 8
            x = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    return x.to(layout.operand_dtype)


@triton.jit
def get_segment_starts(tile_start, config: tl.constexpr):
    """Return the first token of each segment of the tile at token `tile_start`."""
    return tile_start + tl.arange(0, config.block_n // config.segment_size) * config.segment_size


@triton.jit
def get_token_offsets(config: tl.constexpr):
    """Return, for each row of a tile, its segment's offset and its offset in the segment."""
    SEGMENT_COUNT: tl.constexpr = config.block_n // config.segment_size
    segment_offsets = tl.arange(0, config.block_n) % SEGMENT_COUNT * config.segment_size
    return segment_offsets, tl.arange(0, config.block_n) // SEGMENT_COUNT


@triton.jit
def load_page_indices(
    table_row, tokens, token_stop, config: tl.constexpr, IS_SPECULATIVE: tl.constexpr = False
):
    """Return the pages of the `tokens` below `token_stop`, from a row of the block table.

    A speculative load, before the PDL wait, is volatile: it must leave no stale line in L1.
    """
    entries = (tokens.to(tl.uint32) // config.page_size).to(tl.int32)
    pointers = table_row + entries * config.table_entry_stride
    return tl.load(pointers, tokens < token_stop, other=0, volatile=IS_SPECULATIVE).to(tl.uint32)


@triton.jit
def _get_token_pointers(cache, pages, tokens, layout: tl.constexpr, config: tl.constexpr):
    offsets_in_page = tokens.to(tl.uint32) % config.page_size
    pointers = cache + offsets_in_page.to(tl.int64) * layout.strides[1]
    return pointers + pages.to(tl.int64) * layout.strides[0]


@triton.jit
def load_cache_tile(
    cache, pages, tile_start, kv_start, kv_stop, layout: tl.constexpr, config: tl.constexpr
):
    """Return the operand tiles of the tokens from `tile_start`, whose segments are in `pages`.

    Tokens outside `range(kv_start, kv_stop)` are not loaded, and give zeros.
    """
    SEGMENT_COUNT: tl.constexpr = config.block_n // config.segment_size
    segment_offsets, inner_offsets = get_token_offsets(config)
    row_mask = segment_offsets + inner_offsets < kv_stop - tile_start
    if config.window is not None:
        row_mask &= segment_offsets + inner_offsets >= kv_start - tile_start
    pages = pages[None, :].broadcast_to(config.segment_size, SEGMENT_COUNT).reshape(config.block_n)
    if config.block_n % config.page_size == 0:  # then `tile_start` is the start of a page
        segment_starts = segment_offsets
    else:
        segment_starts = tile_start + segment_offsets
    row_pointers = _get_token_pointers(cache, pages, segment_starts, layout, config)
    row_pointers += inner_offsets.to(tl.int64) * layout.strides[1]
    tiles = ()
    for i in tl.static_range(len(layout.load_ranges)):
        pointers, mask = _get_column_pointers(row_pointers, row_mask, layout, i, IS_CACHE=True)
        stored = tl.load(pointers, mask, other=0.0)
        if not layout.is_packed:
            tiles += (_convert_to_operand(stored, layout),)
        elif layout.has_packed_conversion:
            tiles += (
                tl.inline_asm_elementwise(_CONVERT_EVEN, "=r,r", [stored], tl.float16, True, 2),
                tl.inline_asm_elementwise(_CONVERT_ODD, "=r,r", [stored], tl.float16, True, 2),
            )
        else:
            tiles += (
                _convert_to_operand(stored.to(tl.uint8), layout),
                _convert_to_operand((stored >> 8).to(tl.uint8), layout),
            )
    return tiles


@triton.jit
def prefetch_tokens(
    cache, kv_head, pages, tokens, mask, layout: tl.constexpr, config: tl.constexpr
):
    """Prefetch one head of `tokens` into L2."""
    ELEMENT_COUNT: tl.constexpr = layout.load_ranges[-1].stop
    ELEMENT_BITS: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth
    cache += kv_head.to(tl.int64) * layout.strides[2]
    row_pointers = _get_token_pointers(cache, pages, tokens, layout, config)
    prefetch_bytes(row_pointers, ELEMENT_COUNT * ELEMENT_BITS // 8, True, mask)
