"""The manual is true to the code: its samples run, its links lead somewhere, and its messages and names exist."""

import re
from pathlib import Path

import pytest

from geomops import sparsetensor

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ROOT / "packages"
READMES = sorted(file.with_name("README.md") for file in PACKAGES.glob("*/pyproject.toml"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *READMES]


def named(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if page in READMES or blocks(page, "python")], ids=named)
def test_each_sample_runs_by_itself(page, run_python):
    samples = blocks(page, "python")
    assert samples
    result = run_python(f"for sample in {samples!r}: exec(sample, {{}})")
    assert result.returncode == 0, result.stderr


def test_commands_name_sessions_and_files_that_exist():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    sessions = re.findall(r"@nox\.session.*\ndef (\w+)", (ROOT / "noxfile.py").read_text(encoding="utf-8"))
    assert {"demo", "tests"} <= set(re.findall(r"nox -s (\w+)", text)) <= set(sessions)
    paths = re.findall(r"\./(packages/\w+)\b", text) + re.findall(r"\b((?:examples|benchmarks)/\w+\.py)", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"(?<!!)\[[^\]]+\]\((?!http)([\w./]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_troubleshooting_quotes_real_messages():
    folders = [ROOT / "shared_cuda", ROOT / "shared_python", *PACKAGES.glob("*/csrc"), *PACKAGES.glob("*/src")]
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".h", ".cuh", ".cpp")]
    source = "\n".join(file.read_text(encoding="utf-8") for file in [ROOT / "noxfile.py", *files])
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    messages = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    assert messages
    assert [each for each in messages if not re.search(".*".join(map(re.escape, each.split("…"))), source)] == []


def test_sparsetensors_tables_list_exactly_its_names():
    readme = (PACKAGES / "sparsetensor" / "README.md").read_text(encoding="utf-8")
    section = readme.partition("\n## Names\n")[2].partition("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    listed = {name.replace("…", "Minkowski") for cell in cells for name in re.findall(r"`([\w…]+)`", cell)}
    modules = sparsetensor, sparsetensor.utils, sparsetensor.MinkowskiFunctional, sparsetensor.modules.resnet_block
    assert listed == {name for module in modules for name in module.__all__}
