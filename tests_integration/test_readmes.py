"""The code in each package's README runs."""

import re
from pathlib import Path

import pytest

READMES = sorted(Path(__file__).parent.parent.glob("packages/*/README.md"))


@pytest.mark.parametrize("readme", READMES, ids=lambda path: path.parent.name)
def test_the_samples_run(readme, run_python):
    samples = re.findall(r"```python\n(.*?)```", readme.read_text(encoding="utf-8"), re.DOTALL)
    assert samples
    result = run_python("\n".join(samples))
    assert result.returncode == 0, result.stderr
