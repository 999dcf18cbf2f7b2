"""The scheduler and the block pool, against a cache that stores token prefixes in place of keys and values."""

import random

import pytest
import torch

from nbinfer_engine.backends.native.inputs import pack, unpack
from nbinfer_engine.scheduling.blocks import BlockPool
from nbinfer_engine.scheduling.scheduler import Scheduler
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_kernels.paging import PAGE, CacheLayout, Span
from tests.engine.harness import generation


class PrefixCache:
    """Follows the spans as the kernels do, and checks that each row sees exactly its own sequence."""

    def __init__(self, layout):
        self.layout, self.blocks = layout, {}

    def step(self, chunks):
        chunks = sorted(chunks, key=lambda chunk: chunk.tokens > 1)
        inputs = unpack(*pack(chunks, self.layout))
        owners = [chunk.sequence.tokens for chunk in chunks for _ in range(chunk.tokens)]
        table, spans = inputs.batch.blocks.tolist(), [Span(*span) for span in inputs.batch.spans.tolist()]
        assert inputs.tokens.tolist() == [tokens[at] for tokens, at in zip(owners, inputs.positions, strict=True)]
        for span in spans:
            for position in range(span.position, span.position + span.rows):
                self.blocks[self.raw_slot(table, span, position)] = hash(tuple(owners[span.row][: position + 1]))
            if self.layout.bits and (span.position + span.rows) % PAGE == 0:
                page = [self.blocks[self.raw_slot(table, span, slot)] for slot in range(PAGE)]
                self.blocks |= {(table[span.history + span.position // PAGE], slot): page[slot] for slot in range(PAGE)}
        for span in spans:
            for position in range(span.position + span.rows):
                if position // PAGE == span.position // PAGE:
                    slot = self.raw_slot(table, span, position)
                elif self.layout.bits and position < self.layout.raw_tokens:
                    slot = span.sinks, position
                else:
                    slot = table[span.history + position // PAGE], position % PAGE
                assert self.blocks[slot] == hash(tuple(owners[span.row][: position + 1]))

    def raw_slot(self, table, span, position):
        index, slot = divmod(position % PAGE, self.layout.raw_tokens)
        return table[span.raw + index], slot


def layout_of(bits):
    return CacheLayout(2, 1, 64, torch.float16, bits)


def finish_step(scheduler, chunks):
    due = [chunk.sequence for chunk in chunks if not chunk.sequence.pending]
    scheduler.complete(chunks, {sequence.task.id for sequence in due if sequence.append(len(sequence.tokens) % 3)})


@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.parametrize("seed", range(25))
def test_any_workload_finishes_on_the_right_blocks_and_leaks_none(bits, seed):
    dice = random.Random(seed)
    blocks = dice.randint(9, 30)
    pool = BlockPool(blocks, layout_of(bits), reusable_blocks=dice.choice([0, 3, blocks]))
    most, budget = dice.randint(1, 6), dice.choice([1, 7, 32, 100])
    scheduler, cache = Scheduler(pool, most, budget), PrefixCache(layout_of(bits))
    stems = [[dice.randrange(3) for _ in range(128)] for _ in range(2)]
    sequences = []
    for _ in range(8):
        prompt = dice.choice(stems)[: dice.choice([1, 31, 32, 33, 64, 70, 96])]
        task = generation(prompt, dice.choice([1, 2, 33, min(128, pool.longest_sequence) - len(prompt)]))
        task.max_length = min(task.max_length, pool.longest_sequence)
        task.alone_until = dice.choice([0, 0, 0, 1, 999])
        sequences.append(Sequence(task))
    arriving, cancelled = list(sequences), set()
    for _ in range(20_000):
        if arriving and (not scheduler or dice.random() < 0.3):
            scheduler.add(arriving.pop())
        if dice.random() < 0.005:
            cancelled.add(victim := dice.choice(sequences).task.id)
            scheduler.remove({victim})
        if chunks := scheduler.schedule():
            assert len(chunks) <= most
            assert sum(chunk.tokens for chunk in chunks if chunk.tokens > 1) <= budget
            assert len(chunks) == 1 or not any(chunk.sequence.alone for chunk in chunks)
            cache.step(chunks)
            finish_step(scheduler, chunks)
        elif not arriving:
            break
    assert all(len(one.tokens) == one.task.max_length for one in sequences if one.task.id not in cancelled)
    assert pool.available == blocks


def test_prompts_that_arrive_together_compute_their_shared_prefix_once():
    scheduler = Scheduler(BlockPool(100, layout_of(4), reusable_blocks=100), 8, 1000)
    for last in range(4):
        scheduler.add(Sequence(generation([5] * 96 + [last, last], 1)))
    assert [chunk.tokens for chunk in scheduler.schedule()] == [98, 2, 2, 2]


def test_a_full_cache_preempts_the_youngest():
    scheduler = Scheduler(BlockPool(3, layout_of(0)), 8, 1000)
    old, young = (Sequence(generation([token] * 30, 60)) for token in (1, 2))
    scheduler.add(old)
    scheduler.add(young)
    steps = []
    while chunks := scheduler.schedule():
        steps.append([(chunk.sequence, chunk.tokens) for chunk in chunks])
        finish_step(scheduler, chunks)
    assert all(step[0][0] is old for step in steps[:60])
    assert steps[60] == [(young, 33)]  # its prompt and three tokens, computed again
