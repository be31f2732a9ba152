"""Seeds for the samples of a prompt, and for requests that have none."""

import hashlib
import itertools
import secrets

from hotloop.engine.sampling_params import check_seed

_SEED_BITS = 63


def derive_sample_seed(seed: int, sample_index: int) -> int:
    """Return the seed of one of a prompt's samples. Sample 0 uses `seed` itself."""
    return seed if sample_index == 0 else _hash_seed(seed, sample_index, domain=b"sample")


class SeedSource:
    """A sequence of seeds that `seed` determines, or random seeds if it is None. Thread-safe."""

    def __init__(self, seed: int | None) -> None:
        self._seed = None if seed is None else check_seed(seed)
        self._request_indices = itertools.count()

    def generate_seed(self) -> int:
        if self._seed is None:
            return secrets.randbits(_SEED_BITS)
        return _hash_seed(self._seed, next(self._request_indices), domain=b"request")


def _hash_seed(seed: int, index: int, domain: bytes) -> int:
    """Hash both values, because `seed + index` would repeat the samples of `seed + 1`."""
    message = (seed % 2**64).to_bytes(8) + index.to_bytes(8)  # the sampler uses 64 bits of a seed
    digest = hashlib.blake2b(message, digest_size=8, person=domain).digest()
    return int.from_bytes(digest) >> (64 - _SEED_BITS)
