"""The code in each package's README runs, and sparsetensor's lists exactly its names."""

import re
from pathlib import Path

import pytest

from geomops import sparsetensor

PACKAGES = Path(__file__).resolve().parents[1] / "packages"
READMES = sorted(file.with_name("README.md") for file in PACKAGES.glob("*/pyproject.toml"))


@pytest.mark.parametrize("readme", READMES, ids=lambda path: path.parent.name)
def test_the_samples_run(readme, run_python):
    samples = re.findall(r"```python\n(.*?)```", readme.read_text(encoding="utf-8"), re.DOTALL)
    assert samples
    result = run_python("\n".join(samples))
    assert result.returncode == 0, result.stderr


def test_sparsetensors_tables_list_exactly_its_names():
    readme = (PACKAGES / "sparsetensor" / "README.md").read_text(encoding="utf-8")
    section = readme.partition("\n## Names\n")[2].partition("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    listed = {name.replace("…", "Minkowski") for cell in cells for name in re.findall(r"`([\w…]+)`", cell)}
    modules = sparsetensor, sparsetensor.utils, sparsetensor.MinkowskiFunctional, sparsetensor.modules.resnet_block
    assert listed == {name for module in modules for name in module.__all__}
