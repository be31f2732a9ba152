"""Contracts of attention over a paged cache."""

from torch import Tensor

from hotloop.fake_impls.checks import FLOATS, INDICES, check, check_dense_rows
from hotloop.fake_impls.kv_cache_layouts import CACHE_DTYPES, check_caches, check_scale

MAX_HEAD_SIZE = 256
MAX_LATENT_SIZE = 512
MAX_LATENT_EXTRA = 128  # the rotary columns that follow the latent


def _check_paged_cache(name: str, cache: Tensor, q: Tensor) -> None:
    if cache.dim() != 4 or 0 in cache.shape:
        raise ValueError(
            f"{name} must be paged and not empty, [pages, page_size, H, D], got {list(cache.shape)}"
        )
    check_dense_rows(name, cache)
    head_count, head_size = cache.shape[2:]
    if head_size != q.shape[2]:
        raise ValueError(f"{name} must have q's head size {q.shape[2]}, got {head_size}")
    if q.shape[1] % head_count:
        raise ValueError(f"q must have a multiple of {name}'s {head_count} heads, got {q.shape[1]}")


def _check_batch(
    q: Tensor, block_table: Tensor, seq_lens: Tensor, query_starts: Tensor | None
) -> None:
    check("q", q, ("T", "Hq", "D"), FLOATS)
    check_dense_rows("q", q)
    check("seq_lens", seq_lens, (q.shape[0] if query_starts is None else "B",), INDICES, q.device)
    batch_size = seq_lens.shape[0]
    check("block_table", block_table, (batch_size, "max_pages"), INDICES, q.device)
    check("query_starts", query_starts, (batch_size + 1,), INDICES, q.device)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    scale: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    window: int | None = None,
    layer: int | None = None,
) -> Tensor:
    """Causal attention of `q` [T, Hq, D] over caches [pages, page_size, H, D], shaped like `q`.

    Sequence `b` has `seq_lens[b]` tokens, those of `q` included, in the pages `block_table[b]`.
    Its queries are its last tokens: rows `query_starts[b]` to `query_starts[b + 1]`, or row `b`
    without `query_starts`. A row outside all sequences, or with no visible token, gives zeros.

    `scale` multiplies the scores and defaults to `D ** -0.5`. `k_scale` and `v_scale` are those
    given to `write_kv`. With `window`, a query attends to that many tokens, including itself.
    With `layer`, `k_cache` is a whole pool and `v_cache` is None.
    """
    _check_batch(q, block_table, seq_lens, query_starts)
    k_cache, v_cache = check_caches(k_cache, v_cache, layer, q.device)
    if v_cache is None:
        raise ValueError("v_cache is missing: for a latent cache, call mla_attention")
    for name, cache, cache_scale in ("k", k_cache, k_scale), ("v", v_cache, v_scale):
        _check_paged_cache(f"{name}_cache", cache, q)
        check_scale(f"{name}_scale", cache_scale, cache)
    if q.shape[2] > MAX_HEAD_SIZE:
        raise ValueError(f"q must have a head size of at most {MAX_HEAD_SIZE}, got {q.shape[2]}")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None for no limit, got {window}")
    return q.new_empty(q.shape)


def mla_attention(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    value_size: int,
    scale: float,
    query_starts: Tensor | None = None,
    cache_scale: Tensor | None = None,
    layer: int | None = None,
) -> Tensor:
    """Multi-head latent attention of absorbed queries `q` [T, Hq, D], as [T, Hq, value_size].

    `cache` is [pages, page_size, 1, D]. A token's D values are its key, and the first
    `value_size` of them its value. The other arguments are as in `paged_attention`.
    """
    _check_batch(q, block_table, seq_lens, query_starts)
    pool_shape = () if layer is None else ("layers", 1)
    check("cache", cache, (*pool_shape, "pages", "page_size", "H", "D"), CACHE_DTYPES, q.device)
    cache, _ = check_caches(cache, None, layer, q.device)
    _check_paged_cache("cache", cache, q)
    check_scale("cache_scale", cache_scale, cache)
    min_value_size = max(q.shape[2] - MAX_LATENT_EXTRA, 1)
    max_value_size = min(q.shape[2], MAX_LATENT_SIZE)
    if not min_value_size <= value_size <= max_value_size:
        raise ValueError(
            f"value_size must be at most {MAX_LATENT_SIZE}, and 0 to {MAX_LATENT_EXTRA} below "
            f"q's head size {q.shape[2]}, got {value_size}"
        )
    return q.new_empty(q.shape[0], q.shape[1], value_size)
