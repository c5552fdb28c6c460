"""Generation with most tokens skipped must give the memory of running every one."""

from dataclasses import replace

import pytest

from trainprobe.commands.options.setup import Where, make_target
from trainprobe.commands.verdict.assess import assess
from trainprobe.records.trial import Pace

GENERATE = """
    import torch
    from transformers import MistralConfig, MistralForCausalLM

    config = MistralConfig(
        vocab_size=512, hidden_size=512, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, sliding_window={window},
    )
    model = MistralForCausalLM(config).half().cuda().eval()
    prompt = torch.randint(3, 512, (64, 8)).cuda()
    text = model.generate(prompt, max_new_tokens=180, pad_token_id=0, {options})
    assert text.shape == (64, 188) and text[:, :8].equal(prompt)
"""
BY_HAND = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(16, 1024), nn.Linear(1024, 16)
            self.cache, self.position = None, 0

        def forward(self, tokens):
            x = self.table(tokens)
            if {cached}:
                x = self.cache = x if self.cache is None else torch.cat([self.cache, x], 1)
                self.position += 1
            return self.head(((x[:, -1:] @ x.mT).softmax(-1) @ x)[:, 0])

    model, tokens = Model().cuda(), torch.ones(32, 1, dtype=torch.long).cuda()
    with torch.no_grad():
        for step in range(300):
            chosen = model(tokens[:, -1:] if {cached} else tokens).softmax(-1).multinomial(1)
            tokens = torch.cat([tokens, chosen], 1)
            if {stops} and step > 8 and chosen[0].item() == 0:
                break
    assert tokens.shape == (32, 301) and model.position == 300 * {cached}
"""


@pytest.fixture
def ask(runner, script):
    def run(source, in_full=False, **where):
        (trial,) = Where("a10", **where).trials(make_target(script(source)))
        trial = replace(trial, pace=Pace(seconds=100, full_from=0 if in_full else None))
        return assess(runner, trial)

    return run


@pytest.mark.parametrize(
    "source",
    [
        GENERATE.format(window=None, options="do_sample=True"),
        GENERATE.format(window=100, options=""),
        GENERATE.format(window=None, options="cache_implementation='static', disable_compile=True"),
        BY_HAND.format(cached=True, stops=False),
        BY_HAND.format(cached=False, stops=False),
    ],
    ids=["sampled", "sliding", "static", "by hand", "by hand without a cache"],
)
def test_the_peaks_are_those_of_running_every_token(ask, source):
    quick, full = ask(source), ask(source, in_full=True)
    assert quick.fit.verdict == "fits", quick.fit.reason
    assert quick.fit.peak_allocated_bytes == pytest.approx(full.fit.peak_allocated_bytes, rel=0.02)
    assert quick.fit.peak_reserved_bytes == pytest.approx(full.fit.peak_reserved_bytes, rel=0.1)
    assert len(quick.activity.operators) < max(len(full.activity.operators) / 2, 600)
    assert quick.fit.generation.new_tokens in (180, 300)
    assert any("full length" in text for text in quick.fit.assumptions)


def test_a_static_cache_that_transformers_compiles(ask):
    """The compiled path repeats the cache's two heads for four queries, and copies no more."""
    found = ask(GENERATE.format(window=None, options="cache_implementation='static'"))
    fit, cache = found.fit, 64 * 188 * 2 * 256 * 2
    assert fit.complete and fit.generation.new_tokens == 180 and fit.generation.tokens_per_second
    assert found.activity.compiled_calls and 3 * cache < fit.peak_allocated_bytes < 5 * cache


def test_a_loop_of_its_own_does_not_meet_the_last_token_early(ask):
    fit = ask(BY_HAND.format(cached=True, stops=True)).fit
    assert fit.verdict == "fits" and fit.generation.new_tokens == 300, fit.reason


def test_beams_multiply_the_cache(ask):
    fit = ask(GENERATE.format(window=None, options="num_beams=4")).fit
    cache = 4 * 64 * 187 * 2 * 256 * 2
    assert fit.generation.sequences == 256 and cache < fit.peak_allocated_bytes < 3 * cache


def test_a_cache_that_outgrows_the_card(ask):
    fit = ask(
        GENERATE.format(window=None, options="").replace("180", "6000").replace("188", "6008"),
        memory="600MiB",
    ).fit
    cache = 64 * 6007 * 2 * 256 * 2
    assert fit.verdict == "oom" and cache < fit.peak_allocated_bytes < 3 * cache
    assert fit.peak_reserved_bytes < 2 * fit.peak_allocated_bytes
