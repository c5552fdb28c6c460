"""Unmodified scripts reach validation, saving and their second epoch, and write nothing."""

import importlib.util
import re

import pytest
from command import trainprobe

pytestmark = pytest.mark.usefixtures("project")

BERT = "hf_trainer.py --output_dir runs"


def phases(assessment):
    return [span.phase for span in assessment.record.findings.spans]


def schedule(assessment):
    activity = assessment.record.findings
    return activity.epochs, activity.evaluations, activity.saves


def assert_whole_run(assessment, ending="finished"):
    fit, record = assessment.fit, assessment.record
    assert (fit.verdict, record.ending) == ("fits", ending), fit.reason + fit.traceback
    assert fit.not_reached == []
    assert fit.growth == [] and fit.warnings == []
    seen = phases(assessment)
    assert {"forward", "backward", "evaluation", "saving"} <= set(seen)
    assert "evaluation" in seen[seen.index("backward") :]
    assert fit.updates >= 3


@pytest.mark.parametrize(
    "line",
    [
        "accelerate_loop.py",
        "timm_ema.py",
        "detection.py",
        "lstm.py",
        "gan.py",
        "recommender.py SparseAdam",
        "classifier.py --workers 1 --start fork",
        "classifier.py --workers 1 --start spawn",
    ],
)
def test_a_plain_loop(probe, line):
    assert_whole_run(probe(line))


@pytest.mark.parametrize(
    ("line", "assumption"),
    [("classifier.py --compile", "Inductor plans"), ("notebook.ipynb", "magic")],
)
def test_what_was_left_out_is_said(probe, line, assumption):
    found = probe(line)
    assert_whole_run(found)
    assert assumption in " ".join(found.fit.assumptions)


def test_hydra_from_the_command_line(project):
    pytest.importorskip("hydra")
    run = trainprobe("fit", "--gpu", "t4", "hydra_app.py", "batch_size=64", cwd=project)
    (result,) = run.json["results"]
    assert (run.status, result["batch_size"], result["not_reached"]) == (0, 64, [])


@pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="needs ultralytics")
def test_yolo(probe):
    assert_whole_run(probe("yolo.py"), ending="stopped")


def test_routing_by_guessed_values_is_close_to_real_routing(probe):
    fast, real = probe("experts.py"), probe("experts.py", values="real")
    assert_whole_run(fast)
    assert fast.fit.peak_allocated_bytes == pytest.approx(real.fit.peak_allocated_bytes, rel=0.04)


def test_trainer_by_epoch(probe):
    found = probe(
        f"{BERT} --num_train_epochs 30 --eval_strategy epoch --save_strategy epoch --fp16 "
        "--load_best_model_at_end --gradient_accumulation_steps 4"
    )
    assert_whole_run(found)
    assert schedule(found) == (30, 30, 30)
    assert "trained to step 7500" in found.fit.output and found.activity.position.step == 7500
    lengths = {shape[1] for shape in embedded_shapes(found.record.findings)}
    assert max(lengths) == 96


def embedded_shapes(activity):
    calls = (activity.operators[index] for index in set(activity.sequence))
    return [call.outputs[0].shape for call in calls if call.name == "aten::native_layer_norm"]


def test_trainer_by_steps_within_one_epoch(probe):
    found = probe(f"{BERT} --num_train_epochs 1 --eval_strategy steps --eval_steps 250")
    assert_whole_run(found)
    assert schedule(found) == (1, 4, 2)
    assert "forward" in phases(found)[phases(found).index("evaluation") :]


def test_trainer_does_only_what_it_is_configured_to(probe):
    found = probe(f"{BERT} --num_train_epochs 30 --save_strategy no")
    assert (found.fit.verdict, schedule(found)) == ("fits", (30, 0, 0))
    assert not {"evaluation", "saving"} & set(phases(found))


def test_lora_on_a_stream(probe):
    found = probe("hf_language_model.py --lora --stream")
    assert_whole_run(found)
    assert schedule(found) == (1, 200, 100)
    lines = [share.name for share in found.fit.largest_lines]
    assert "the backward pass" in lines and not any("accelerator.py" in line for line in lines)
    assert "trained to step 100000" in found.fit.output


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_mixtral(probe, implementation):
    assert_whole_run(probe(f"hf_language_model.py --stream --experts {implementation}"))


def test_evaluation_logits_pile_up_over_the_real_loader(probe):
    fit = probe("hf_language_model.py --stream --vocabulary 2000 --metrics", memory="4GiB").fit
    assert (fit.verdict, fit.peak_phase) == ("oom", "evaluation")
    logits = 8 * 64 * 2000 * 4
    assert fit.growth[0].bytes_per_iteration == pytest.approx(logits, rel=0.01)
    assert fit.growth[0].iterations == 1024


@pytest.mark.parametrize("flags", ["", "--metrics --eval-accumulation-steps 60"])
def test_evaluation_logits_that_are_dropped_or_moved(probe, flags):
    fit = probe(f"hf_language_model.py --stream --vocabulary 2000 {flags}", memory="4GiB").fit
    assert fit.verdict in ("fits", "tight")  # ever larger concatenations fill the cache


def test_lightning_by_epoch(probe):
    found = probe("lightning_module.py max_epochs=100 min_epochs=50")
    assert_whole_run(found)
    assert schedule(found) == (100, 100, 100)
    assert "validated in epoch 99" in found.fit.output and "fitted" in found.fit.output


def test_lightning_by_steps_under_its_old_name(probe):
    found = probe(
        "lightning_module.py old=1 max_steps=100000 accumulate_grad_batches=2 save_steps=10000 "
        "val_check_interval=5000 check_val_every_n_epoch=None"
    )
    assert_whole_run(found)
    assert schedule(found) == (100, 40, 10)


def test_lightning_with_short_epochs_and_rare_validation(probe):
    found = probe("lightning_module.py images=128 max_epochs=995 check_val_every_n_epoch=50")
    assert (found.fit.verdict, schedule(found)[:2]) == ("fits", (995, 19)), found.fit.reason
    assert re.findall(r"validated in epoch (\d+)", found.fit.output) == ["994"]


def test_lightning_does_only_what_it_is_configured_to(probe):
    found = probe(
        "lightning_module.py max_epochs=5 check_val_every_n_epoch=10 enable_checkpointing=False"
    )
    assert (found.fit.verdict, schedule(found)) == ("fits", (5, 0, 0))
    assert "validated" not in found.fit.output and "saving" not in phases(found)
