"""The choices that the build makes from its environment."""

import pytest


@pytest.mark.parametrize(
    ("chips", "present", "expected"),
    [
        ("8.6;9.0+PTX", "7.5", ["compute_90", "sm_86", "sm_90a"]),
        ("7.0 Turing", "", ["compute_75", "sm_75"]),
        ("", "9.0 9.0 12.0", ["sm_120", "sm_90a"]),
        ("", "", ["compute_80", "sm_75", "sm_80", "sm_90a"]),
    ],
)
def test_the_chips_are_those_named_else_those_present(extension, monkeypatch, chips, present, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", chips)
    monkeypatch.setattr(extension, "chips_present", lambda: present)
    assert extension.architectures() == expected


@pytest.mark.parametrize(("chips", "message"), [("sm90", "expected entries such as"), ("6.1", "7.5 or later")])
def test_chips_that_cannot_be_built_for_are_refused(extension, monkeypatch, chips, message):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", chips)
    with pytest.raises(RuntimeError, match=message):
        extension.architectures()


def test_a_missing_nvcc_is_an_error_only_when_cuda_is_demanded(extension, monkeypatch):
    monkeypatch.setattr(extension.shutil, "which", lambda _: None)
    monkeypatch.delenv("GEOMOPS_CUDA", raising=False)
    assert extension.find_nvcc() is None
    monkeypatch.setenv("GEOMOPS_CUDA", "1")
    with pytest.raises(RuntimeError, match="nvcc is neither"):
        extension.find_nvcc()


def test_cuda_can_be_turned_off(extension, monkeypatch):
    monkeypatch.setattr(extension.shutil, "which", lambda name: name)
    monkeypatch.setenv("GEOMOPS_CUDA", "0")
    assert extension.find_nvcc() is None


@pytest.mark.parametrize(("flags", "kept"), [("", False), ("-g1", True)])
def test_symbols_are_kept_only_when_asked_for(extension, monkeypatch, tmp_path, flags, kept):
    (tmp_path / "module.cpp").write_text("int a_hidden_function() { return 0; }")
    monkeypatch.setenv("GEOMOPS_CUDA", "0")
    monkeypatch.setenv("CXXFLAGS", flags)
    assert (b"a_hidden_function" in extension.build(tmp_path, tmp_path / "build").read_bytes()) == kept
