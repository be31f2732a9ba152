"""`allocate`, `commit` and `rollback`, against a model of each sequence's tokens."""

from array import array
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from hotloop.cache import KVPool, OutOfPages
from hotloop.engine.kv_cache_manager import CacheKey, KVCacheManager

PAGE_SIZE = 3
PAGE_COUNT = 12
MAX_LENGTH = 18
INVALID_VALUE = -1


def hash_prefix(tokens, position):
    """Return a fake key. Like a real one, it depends on every token up to `position`."""
    return hash(tuple(tokens[: position + 1])) % 2**20


@dataclass
class ExpectedSequence:
    key: CacheKey
    sequence_id: int
    committed_length: int
    length: int


@seed(0)
@settings(max_examples=60, stateful_step_count=40, deadline=None, database=None)
class ManagerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = KVPool(1, PAGE_COUNT, PAGE_SIZE, 1, 1, torch.float32, "cpu", latent=True)
        self.values = self.pool.k[0].view(-1).numpy()
        self.manager = KVCacheManager(self.pool, None, row_count=3, max_length=MAX_LENGTH)
        self.sequences = {}
        self.freed = []

    def select_row(self, index):
        return list(self.sequences)[index % len(self.sequences)]

    def get_slots(self, row, start, end):
        return self.manager.get_slots(np.full(end - start, row), np.arange(start, end))

    @precondition(lambda self: self.manager.has_free_row)
    @rule(first_token=st.integers(0, 1), length=st.integers(1, 10), is_shared=st.booleans())
    def add_sequence(self, first_token, length, is_shared):
        key = CacheKey(array("i", range(first_token, first_token + length)), is_shared)
        try:
            row = self.manager.add_sequence(key)
        except OutOfPages:
            return
        cached_length = int(self.manager.lengths[row])
        assert cached_length < length and (is_shared or cached_length == 0)
        sequence_id = int(self.manager.sequence_ids[row])
        self.sequences[row] = ExpectedSequence(key, sequence_id, cached_length, cached_length)

    @precondition(lambda self: self.sequences)
    @rule(counts=st.lists(st.integers(0, 7), min_size=3, max_size=3), token=st.integers(0, 1))
    def allocate_and_write(self, counts, token):
        sequences = list(self.sequences.values())
        counts = [min(n, MAX_LENGTH - s.length) for n, s in zip(counts, sequences, strict=False)]
        try:
            starts = self.manager.allocate(np.array(list(self.sequences)), np.array(counts))
        except OutOfPages:
            return
        assert starts.tolist() == [sequence.length for sequence in sequences]
        for (row, sequence), count in zip(self.sequences.items(), counts, strict=True):
            start, end = sequence.length, sequence.length + count
            tokens = sequence.key.tokens
            tokens.extend([token] * (end - len(tokens)))
            values = [hash_prefix(tokens, position) for position in range(start, end)]
            self.values[self.get_slots(row, start, end)] = values
            sequence.length = end

    @precondition(lambda self: self.sequences)
    @rule(index=st.integers(0, 2), rejected_count=st.sampled_from([0, 0, 1, 4]))
    def commit(self, index, rejected_count):
        row = self.select_row(index)
        sequence = self.sequences[row]
        length = max(sequence.length - rejected_count, sequence.committed_length)
        self.manager.commit(np.array([row]), np.array([sequence.sequence_id]), np.array([length]))
        sequence.committed_length = length

    @precondition(lambda self: self.freed)
    @rule()
    def commit_freed_sequence(self):
        row, sequence_id = self.freed[-1]
        self.manager.commit(np.array([row]), np.array([sequence_id]), np.array([MAX_LENGTH]))

    @precondition(lambda self: self.sequences)
    @rule(index=st.integers(0, 2), was_shared=st.booleans())
    def roll_back(self, index, was_shared):
        """Simulate a step that failed to write the uncommitted tokens."""
        row = self.select_row(index)
        sequence = self.sequences[row]
        if was_shared:
            self.manager.share_allocated_pages(row)
        self.values[self.get_slots(row, sequence.committed_length, sequence.length)] = INVALID_VALUE
        self.manager.rollback(row)
        sequence.length = sequence.committed_length
        assert len(self.manager.get_pages(row)) == -(-sequence.length // PAGE_SIZE)

    @precondition(lambda self: self.sequences)
    @rule(index=st.integers(0, 2), cache_pages=st.booleans())
    def free(self, index, cache_pages):
        row = self.select_row(index)
        sequence = self.sequences.pop(row)
        self.values[self.get_slots(row, sequence.committed_length, sequence.length)] = INVALID_VALUE
        self.manager.free(row, cache_pages)
        self.freed.append((row, sequence.sequence_id))

    @invariant()
    def check_each_sequence_reads_its_own_values(self):
        for row, sequence in self.sequences.items():
            assert self.manager.lengths[row] == sequence.length
            assert self.manager.committed_lengths[row] == sequence.committed_length
            expected = [hash_prefix(sequence.key.tokens, p) for p in range(sequence.length)]
            assert self.values[self.get_slots(row, 0, sequence.length)].tolist() == expected

    @invariant()
    def check_reference_counts(self):
        pages = [page for row in self.sequences for page in self.manager.get_pages(row)]
        for page in range(PAGE_COUNT):
            assert self.pool.allocator.references(page) == pages.count(page)
        assert self.pool.allocator.free_pages == PAGE_COUNT - len(set(pages))


TestKVCacheManager = ManagerMachine.TestCase


def test_rollback_removes_shared_pages_from_the_prefix_cache():
    pool = KVPool(1, PAGE_COUNT, PAGE_SIZE, 1, 1, torch.float32, "cpu")
    manager = KVCacheManager(pool, None, row_count=3, max_length=MAX_LENGTH)

    def add_sequence():
        return manager.add_sequence(CacheKey(array("i", range(10)), is_shared=True))

    owner = add_sequence()
    rows = np.array([owner])
    manager.allocate(rows, 10)
    manager.share_allocated_pages(owner)
    manager.commit(rows, manager.sequence_ids[rows], np.array([4]))
    sharer = add_sequence()
    assert manager.lengths[sharer] == 9
    manager.rollback(owner)
    manager.free(sharer, cache_pages=True)
    assert manager.lengths[add_sequence()] == 3
