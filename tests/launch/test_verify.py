import re

from support.commands import hpcpar
from support.experiments import write


def test_verify_passes_an_exact_layout_with_dropout_at_a_smaller_size(tmp_path):
    changes = {"model.name": "lab:with_dropout", "data": {"name": "synthetic", "size": 4096, "args": {"classes": 4}}}
    pipeline = {"stages": 2, "microbatches": 2, "local_replicas": 2, "split": [1, 11]}
    changes["parallel"] = {"spatial": {"grid": "2x1", "stages": 1}, "pipeline": pipeline}
    output = hpcpar("verify", write(tmp_path, {**changes, "train.precision": "bf16"})).stdout
    assert "images to 128x128" in output
    errors = re.findall(r"^ +(\d+) +\S+ +(\S+) +\S+ +ok", output, re.MULTILINE)
    assert [group for group, _ in errors] == ["0", "1", "6", "11"]
    assert max(float(error) for _, error in errors) < 1e-9
    assert [path.name for path in tmp_path.iterdir()] == ["exp.yaml"]


def test_verify_exits_1_on_a_wrong_rule(tmp_path):
    path = write(tmp_path, {"model.name": "lab:mistiled", "parallel.spatial.grid": "2x1"})
    output = hpcpar("verify", path, "--size", "24x20", status=1).stdout
    assert re.search(r"0\.weight +MISMATCH", output)


def test_an_operation_without_a_rule_is_refused_before_submission(tmp_path):
    path = write(tmp_path, {"model.name": "lab:spectral", "parallel.spatial.grid": "2x1"})
    errors = hpcpar("submit", path.name, "--local", status=2).stderr
    assert re.match(
        r"exp.yaml:\d+: parallel.spatial: torch.fft.fft2 cannot run on tiles, in layer 1 \(Spectral\)", errors
    )
    assert not (tmp_path / "runs").exists()


def test_a_language_model_that_is_recomputed_verifies_with_its_dropout_off(tmp_path):
    (tmp_path / "book.txt").write_text("the cat sat on the mat " * 40)
    changes = {"data": {"name": "text", "root": str(tmp_path / "book.txt"), "args": {"length": 5}}}
    changes |= {"model": {"name": "transformer", "args": {"width": 8}}, "train.recompute": True}
    assert "gradients match" in hpcpar("verify", write(tmp_path, {**changes, "parallel.pipeline.stages": 2})).stdout
