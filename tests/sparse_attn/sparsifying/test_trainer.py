import copy

import pytest

from sparse_attn import convert

from .test_sparsify import assert_same, build, measure, text, transformers

pytest.importorskip("accelerate")

from sparse_attn.trainer import SparsifyCallback


def trainer(dense, rows, held_out, folder, **settings):
    model = convert(copy.deepcopy(dense))
    callback = SparsifyCallback(model, held_out)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=24,
        learning_rate=1e-3,
        gradient_accumulation_steps=2,
        save_steps=12,
        logging_steps=12,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]), callback


@pytest.fixture
def problem(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in text(1, size=160)[0]["input_ids"]]
    return build("gpt2"), rows, text(2), tmp_path


def test_a_trainer_sparsifies_logs_and_resumes(problem):
    dense, rows, held_out, folder = problem
    whole, callback = trainer(*problem)
    whole.train()
    assert measure(whole.model, dense, held_out) == pytest.approx(callback.score, rel=5e-3)
    assert callback.score.divergence <= 0.02
    assert callback.score.density < whole.state.log_history[0]["density"] * 1.05 < 0.8
    assert whole.evaluate(rows[:8])["eval_loss"] > 2  # The model's own loss again.
    resumed, _ = trainer(*problem)
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-12"))
    assert_same(resumed.model, whole.model)

    (folder / "checkpoint-12" / "sparsify.pt").unlink()
    with pytest.raises(ValueError, match="is missing"):
        trainer(*problem)[0].train(resume_from_checkpoint=str(folder / "checkpoint-12"))
