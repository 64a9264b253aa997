import pytest
import torch
from tensor_files import Opened, dump

from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import case_identity


def export(folder, x_val, extension):
    save = dump if extension == "pkl" else torch.save
    save((torch.ones(2), "causal", torch.ones(1)), folder / f"x_{x_val}-input.{extension}")
    save(torch.tensor([2.0]), folder / f"x_{x_val}-aten-fwd-output.{extension}")
    save({"lse": torch.tensor([3.0])}, folder / f"x_{x_val}-triton_v2-fwd-output.{extension}")
    save([torch.tensor([4.0]), None], folder / f"x_{x_val}-aten-bwd-grad.{extension}")


@pytest.mark.parametrize("extension", ["pkl", "pt"])
@pytest.mark.parametrize("x_val", ["(4, 48, 128)", "0", "1e-05", "[a-input]"])
def test_files_become_cases_backends_inputs_outputs_and_gradients(tmp_path, x_val, extension):
    export(tmp_path, x_val, extension)
    opened = Opened(tmp_path)
    (case,) = opened.snapshot.manifest.cases
    assert (opened.snapshot.manifest.kind, case.id) == ("tritonbench", f"x_{x_val}")
    assert (list(case.inputs.tensors), case.inputs.values) == (["0", "2"], {"1": "causal"})
    assert list(case.backends["aten"].tensors) == ["output", "grad.0"]
    assert case.backends["aten"].values == {"grad.1": None}
    assert opened.numbers(f"x_{x_val}/triton_v2/output.lse") == [3]


def test_the_order_of_an_x_vals_numbers_matters(tmp_path):
    export(tmp_path, "(1, 2, 3, 4)", "pt")
    export(tmp_path, "(1, 3, 2, 4)", "pt")
    assert (
        len({case_identity(case.kernel, case.key) for case in Opened(tmp_path).snapshot.manifest.cases}) == 2
    )


def test_a_damaged_export_and_a_stray_file_hide_nothing(tmp_path):
    export(tmp_path, "0", "pt")
    (tmp_path / "x_0-aten-fwd-output.pt").write_bytes(b"")
    torch.save(torch.ones(1), tmp_path / "extra.pt")
    opened = Opened(tmp_path)
    assert "is empty" in opened.damage("x_0/aten/output")
    assert (opened.numbers("x_0/aten/grad.0"), opened.numbers("extra")) == ([4], [1])


def test_two_exports_into_one_folder_are_refused(tmp_path):
    export(tmp_path, "0", "pt")
    export(tmp_path, "0", "pkl")
    with pytest.raises(NumdiffError, match="both give the id"):
        Opened(tmp_path)
