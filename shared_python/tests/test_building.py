"""The choices that the build makes from its environment, with stand-ins for nvcc and nvidia-smi."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

CHIPS = {"12.4": [50, 70, 75, 80, 86, 87, 89, 90], "13.0": [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121]}


@pytest.fixture
def machine(building, monkeypatch, tmp_path):
    """Sets up a machine with a toolkit of a version, and perhaps a GPU, and returns what would be built on it."""

    def program(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def make(nvcc="13.0", gpus="", driver="580.1", cuda="", chips="", **variables):
        known = " ".join(f"compute_{each}" for each in CHIPS.get(nvcc, []))
        program("nvcc", f'case "$1" in --version) echo "release {nvcc}, V{nvcc}.1";; --list*) echo {known};; esac')
        answers = f'case "$1" in *cap) echo {gpus};; *version) echo {driver};; *) echo "{cuda}";; esac'
        program("nvidia-smi", answers if gpus else "exit 1")
        for name in ("CUDA_HOME", "GEOMOPS_CUDA", "GEOMOPS_CHECK_DRIVER"):
            monkeypatch.delenv(name, raising=False)
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        for name, value in {"PATH": path, "TORCH_CUDA_ARCH_LIST": chips, **variables}.items():
            monkeypatch.setenv(name, value)
        toolkit = building.toolkit.find_toolkit()
        return toolkit and " ".join(building.chips.architectures(toolkit))

    return make


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ({"chips": "8.6;9.0+PTX", "gpus": "7.5"}, "compute_90 sm_86 sm_90a"),
        ({"gpus": "9.0 9.0 12.0"}, "sm_120 sm_90a"),
        ({"chips": "native", "gpus": "8.9"}, "sm_89"),
        ({}, "compute_80 sm_75 sm_80 sm_90a"),
        ({"chips": "Volta;Turing"}, "compute_75 sm_75"),
        ({"chips": "Blackwell"}, "compute_121 sm_100 sm_103 sm_120 sm_121"),
        ({"chips": "Kepler+Tesla Ampere+Tegra;Blackwell+Tegra;"}, "sm_110 sm_87"),
        ({"chips": "9.0a 10.0a+PTX"}, "compute_100 sm_100a sm_90a"),
        ({"nvcc": "12.4", "gpus": "12.0"}, "compute_90"),
        ({"nvcc": "12.4", "chips": "Ada;Blackwell"}, "compute_89 compute_90 sm_89"),
        ({"gpus": "8.0", "driver": "535.1", "cuda": "CUDA Version: 13.0"}, "sm_80"),
        ({"gpus": "8.0", "driver": "535.1", "GEOMOPS_CHECK_DRIVER": "0"}, "sm_80"),
        ({"nvcc": "12.4", "gpus": "8.0", "driver": "525.1", "cuda": "CUDA Version: 12.0"}, "sm_80"),
        ({"nvcc": "11.8", "GEOMOPS_CUDA": "0"}, None),
    ],
)
def test_what_is_built(machine, setup, expected):
    assert machine(**setup) == expected


def test_every_family_that_torch_names_is_known(building):
    source = Path(pytest.importorskip("torch.utils.cpp_extension").__file__).read_text()
    table = source.partition("named_arches = ")[2].partition("])")[0]
    names = {line.split("'")[1].lower() for line in table.splitlines() if "'" in line}
    assert "hopper" in names <= set(building.chips.FAMILIES)


@pytest.mark.parametrize(
    ("setup", "warning"),
    [({"chips": "7.0 8.0"}, "leaving out sm_70"), ({"nvcc": "12.4", "gpus": "12.0"}, "12.4 does not know sm_120")],
)
def test_a_chip_that_gets_less_is_warned_of(machine, capsys, setup, warning):
    machine(**setup)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"chips": "sm90"}, "expected entries such as"),
        ({"chips": "6.1;Volta"}, "7.5 or later"),
        ({"nvcc": "11.8"}, "is CUDA 11.8, expected 12 or later: install"),
        ({"nvcc": "broken"}, "does not say its version"),
        ({"gpus": "8.6", "cuda": "CUDA Version: 12.4"}, "runs only CUDA 12: update the driver, or set CUDA_HOME"),
        ({"gpus": "8.6", "driver": "550.54"}, "runs only CUDA 12"),
        ({"nvcc": "12.4", "gpus": "8.6", "driver": "470.1"}, "runs only CUDA 11: update the driver\\."),
        ({"GEOMOPS_CUDA": "yes"}, "expected 0 or 1"),
    ],
)
def test_what_cannot_work_is_refused_before_compiling(machine, setup, message):
    with pytest.raises(RuntimeError, match=message):
        machine(**setup)


def test_a_missing_nvcc_is_an_error_only_when_cuda_is_demanded(building, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.delenv("GEOMOPS_CUDA", raising=False)
    assert building.toolkit.find_toolkit() is None
    monkeypatch.setenv("GEOMOPS_CUDA", "1")
    with pytest.raises(RuntimeError, match="nvcc is neither"):
        building.toolkit.find_toolkit()


def test_a_toolkit_under_usr_leaves_the_standard_headers_in_order(building, monkeypatch, tmp_path):
    (tmp_path / "module.cpp").write_text("#include <cstdlib>\nint answer() { return std::abs(-1); }")
    debian = building.toolkit.Toolkit(Path("/usr/bin/nvcc"), (12, 0), Path("/usr"), frozenset([80]))
    monkeypatch.setattr(building.compiling, "find_toolkit", lambda: debian)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    (tmp_path / "libcudart_static.a").write_text("!<arch>\n")
    monkeypatch.setenv("LDFLAGS", f"-L{tmp_path}")
    assert building.build(tmp_path, tmp_path / "build").exists()


def test_pythons_headers_are_found_whatever_the_default_scheme(building, monkeypatch, tmp_path):
    real = sysconfig.get_path
    monkeypatch.setattr(sysconfig, "get_path", lambda name, scheme=None: real(name, scheme) if scheme else tmp_path)
    assert (building.compiling.python_headers() / "Python.h").exists()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_, **__: tmp_path)
    with pytest.raises(RuntimeError, match="python3-dev"):
        building.compiling.python_headers()


def test_native_windows_is_pointed_to_wsl(building, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL 2"):
        building.setup_arguments("scatter")


def test_links_become_copies_where_links_cannot_be_made(building, monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    (tmp_path / "shared_cuda").write_text("../../shared_cuda")
    building.links.restore_links(tmp_path, "scatter")
    assert (tmp_path / "shared_cuda" / "include").is_dir()
    assert (tmp_path / "src" / "geomops" / "scatter" / "_runtime" / "ops.py").is_file()


@pytest.mark.parametrize(("flags", "kept"), [("", False), ("-g1", True)])
def test_symbols_are_kept_only_when_asked_for(building, monkeypatch, tmp_path, flags, kept):
    (tmp_path / "module.cpp").write_text("int a_hidden_function() { return 0; }")
    monkeypatch.setenv("GEOMOPS_CUDA", "0")
    monkeypatch.setenv("CXXFLAGS", flags)
    assert (b"a_hidden_function" in building.build(tmp_path, tmp_path / "build").read_bytes()) == kept
