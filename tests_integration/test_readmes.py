"""The manual is true to the code: its samples run, its links lead somewhere, and its messages and names exist."""

import inspect
import re
from pathlib import Path

import pytest
import torch

from geomops import sparsetensor, spc

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ROOT / "packages"
READMES = sorted(file.with_name("README.md") for file in PACKAGES.glob("*/pyproject.toml"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")), *READMES]
MIGRATION = ROOT / "docs" / "migration.md"


def named(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def sample_with(page, words):
    """The names that a page's one sample with these words defines."""
    (sample,) = [each for each in blocks(page, "python") if words in each]
    exec(sample, names := {})
    return names


@pytest.mark.parametrize("page", [page for page in PAGES if page in READMES or blocks(page, "python")], ids=named)
def test_a_pages_samples_run(page):
    """They build on each other, except where a reader needs only one."""
    samples, names = blocks(page, "python"), {}
    assert samples
    torch.manual_seed(0)
    for number, sample in enumerate(samples, 1):
        exec(compile(sample, f"{named(page)}, sample {number}", "exec"), {} if page == MIGRATION else names)


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_no_sample_hides_under_another_language(page):
    assert set(re.findall(r"^\s*```(.+)", page.read_text(encoding="utf-8"), re.MULTILINE)) <= {"python", "sh", "text"}


@pytest.mark.parametrize(("reach", "stride1", "stride2"), [(4, 1, 1), (6, 1, 2), (5, 2, 2)])
def test_the_flownet_recipe_follows_its_formula(reach, stride1, stride2):
    layer = sample_with(MIGRATION, "pad_size")["Correlation"](reach, 1, reach, stride1, stride2)
    first, second = torch.randn(2, 2, 3, 7, 9, dtype=torch.float64)
    padded = torch.nn.functional.pad(second, [reach] * 4)
    starts = [reach + step * stride2 for step in range(-(reach // stride2), reach // stride2 + 1)]
    costs = torch.stack([(first * padded[..., y : y + 7, x : x + 9]).mean(1) for y in starts for x in starts], 1)
    torch.testing.assert_close(layer(first, second), costs[..., ::stride1, ::stride1])


def test_a_ray_through_a_corner_hits_as_many_cells_as_the_readme_says():
    tree, origin = spc.Spc.make_dense(1, "cpu"), torch.full((1, 3), 3.0)
    hits = spc.unbatched_raytrace(
        tree.octrees, tree.point_hierarchies, tree.pyramids[0], tree.exsum, origin, -origin, 1
    )
    assert len(hits[0]) == 8


def test_commands_name_sessions_and_files_that_exist():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    sessions = re.findall(r"@nox\.session.*\ndef (\w+)", (ROOT / "noxfile.py").read_text(encoding="utf-8"))
    assert {"demo", "tests"} <= set(re.findall(r"nox -s (\w+)", text)) <= set(sessions)
    paths = re.findall(r"\./(packages/\w+)\b", text) + re.findall(r"\b((?:examples|benchmarks)/\w+\.py)", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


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
    listed = {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}
    modules = sparsetensor, sparsetensor.utils, sparsetensor.MinkowskiFunctional, sparsetensor.modules.resnet_block
    assert listed == {name for module in modules for name in module.__all__}


def test_sparsetensors_reference_lists_exactly_its_names():
    """That page sorts them by topic. The other pages take theirs from `__all__`."""
    page = (ROOT / "docs" / "api" / "sparsetensor.rst").read_text(encoding="utf-8")
    names = [name for name in sparsetensor.__all__ if not inspect.ismodule(getattr(sparsetensor, name))]
    assert sorted(re.findall(r"auto(?:class|function):: (\w+)", page)) == sorted(names)
