import tensorsched as ts
from autotune.cost_model.model import CostModel
from autotune.training import __main__ as command
from autotune.training import fitting, samples
from autotune.training.programs import RandomProgram


def test_it_goes_on_from_its_folder_and_writes_a_model(tmp_path, monkeypatch, capsys):
    x = ts.placeholder((66, 64))
    y = ts.compute((64, 64), lambda i, j: x[i, j] + x[i + 1, j] + x[i + 2, j])
    monkeypatch.setattr(samples, "training_program", lambda seed: RandomProgram([x], [y], ""))
    for name, value in {"SCHEDULES": 2, "FAVOURITES": 1, "BEAM_STEPS": 1}.items():
        monkeypatch.setattr(samples, name, value)
    monkeypatch.setattr(fitting, "TREES", 2)
    words = [str(tmp_path / "work"), "--programs", "1", "--output", str(tmp_path / "model.npz")]
    command.train(command.parser().parse_args([*words, "--steps", "compile"]))
    monkeypatch.setattr(command, "compile_sample", None)
    command.train(command.parser().parse_args(words))
    assert "to 2 schedules of 1 program." in capsys.readouterr().out
    assert len(CostModel.load(tmp_path / "model.npz").leaves) == 2
    monkeypatch.setattr(command, "SHIPPED", tmp_path / "model.npz")
    command.train(command.parser().parse_args([*words, "--refine"]))
    assert len(CostModel.load(tmp_path / "model.npz").leaves) == 4
