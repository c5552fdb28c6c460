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


ON_POLICY = """
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4}
    policy = LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_hidden_layers=1, **sizes)).cuda()
    optimizer = torch.optim.AdamW(policy.parameters())
    for _ in range(12):
        prompts = torch.randint(3, 8192, (16, 8)).cuda()
        texts = policy.generate(prompts, max_new_tokens=248, do_sample=True, pad_token_id=0)
        policy(texts, labels=texts).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
SUMMARIES = """
    import tempfile, torch, transformers as hf

    config = hf.T5Config(vocab_size=512, d_model=64, num_layers=1, decoder_start_token_id=0)
    rows = [{"input_ids": row, "labels": row[:16]} for row in torch.randint(3, 512, (32, 128))]
    arguments = hf.Seq2SeqTrainingArguments(
        tempfile.mkdtemp(), num_train_epochs=1, eval_strategy="epoch", report_to="none",
        predict_with_generate=True, generation_max_length=24, generation_num_beams=4,
    )

    def score(found):
        assert found.predictions.shape == (32, 24)
        return {}

    model = hf.T5ForConditionalGeneration(config)
    data = {"train_dataset": rows, "eval_dataset": rows}
    hf.Seq2SeqTrainer(model, arguments, compute_metrics=score, **data).train()
"""


@pytest.fixture
def ask(fit, script):
    return lambda source, flags="": fit(f"{flags} {script(source)}")


@pytest.fixture
def in_full(runner, script):
    """No flag asks for every token."""

    def run(source):
        (trial,) = Where("a10").trials(make_target(script(source)))
        return assess(runner, replace(trial, pace=Pace(seconds=100, full_from=0))).fit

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
def test_the_peaks_are_those_of_running_every_token(ask, in_full, source):
    quick, full = ask(source), in_full(source)
    assert (quick["verdict"], quick["complete"]) == ("fits", True), quick["reason"]
    assert quick["peak_allocated_bytes"] == pytest.approx(full.peak_allocated_bytes, rel=0.02)
    assert quick["peak_reserved_bytes"] == pytest.approx(full.peak_reserved_bytes, rel=0.1)
    assert quick["generation"]["new_tokens"] in (180, 300)
    assert any("full length" in text for text in quick["assumptions"])


def test_a_static_cache_that_transformers_compiles(ask):
    """The compiled path repeats the cache's two heads for four queries, and copies no more."""
    result = ask(GENERATE.format(window=None, options="cache_implementation='static'"))
    generation, cache = result["generation"], 64 * 188 * 2 * 256 * 2
    assert result["complete"] and any("Inductor plans" in text for text in result["assumptions"])
    assert generation["new_tokens"] == 180 and generation["tokens_per_second"]
    assert 3 * cache < result["peak_allocated_bytes"] < 5 * cache


def test_a_loop_of_its_own_does_not_meet_the_last_token_early(ask):
    result = ask(BY_HAND.format(cached=True, stops=True))
    assert result["verdict"] == "fits", result["reason"]
    assert result["generation"]["new_tokens"] == 300


def test_beams_multiply_the_cache(ask):
    result = ask(GENERATE.format(window=None, options="num_beams=4"))
    cache = 4 * 64 * 187 * 2 * 256 * 2
    assert result["generation"]["sequences"] == 256
    assert cache < result["peak_allocated_bytes"] < 3 * cache


def test_an_assistant_drafts_each_token_once(ask):
    source = GENERATE.format(window=None, options="assistant_model=draft").replace("(64,", "(1,")
    drafting = """draft, calls = MistralForCausalLM(config).half().cuda(), []
    draft.register_forward_hook(lambda *_: calls.append(1))
    prompt ="""
    result = ask(source.replace("prompt =", drafting) + "    assert len(calls) < 200")
    assert (result["verdict"], result["generation"]) == ("fits", None), result["reason"]


def test_a_cache_that_outgrows_the_card(ask):
    source = GENERATE.format(window=None, options="").replace("180", "6000").replace("188", "6008")
    result, cache = ask(source, "--memory 600MiB"), 64 * 6007 * 2 * 256 * 2
    assert result["verdict"] == "oom" and cache < result["peak_allocated_bytes"] < 3 * cache
    assert result["peak_reserved_bytes"] < 2 * result["peak_allocated_bytes"]


def test_training_on_what_it_generates(ask):
    result, logits = ask(ON_POLICY), 16 * 256 * 8192 * 4
    assert (result["verdict"], result["complete"], result["updates"]) == ("fits", True, 12)
    assert 3 * logits < result["peak_allocated_bytes"] < 5 * logits


def test_a_trainer_that_evaluates_with_beams(ask):
    result = ask(SUMMARIES)
    assert (result["verdict"], result["complete"]) == ("fits", True), result["reason"]
    assert result["generation"]["sequences"] == 8 * 4
