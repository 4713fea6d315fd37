"""Each package installs alone, from its sdist and from git, and gives the recorded results outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = sorted(file.parent.name for file in ROOT.glob("packages/*/csrc"))
# The package that each one needs, and the modules that it offers.
IMPORT_NAMES = {
    "minkowskiengine": ["sparsetensor", "MinkowskiEngine"],
    "spatial_correlation_sampler": ["correlation", "spatial_correlation_sampler"],
    "spconv": ["sparsetensor", "spconv.pytorch", "cumm.tensorview"],
    "torch_scatter": ["scatter", "torch_scatter"],
}

# Packaging is the subject here, so the builds are the quickest ones: for the CPU, and not optimised.
QUICK = {"GEOMOPS_CUDA": "0", "CXXFLAGS": "-O0", "CUDA_VISIBLE_DEVICES": "", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
# An isolated build also proves the list of build requirements, but it needs the network.
ISOLATION = [] if os.environ.get("CI") else ["--no-build-isolation"]

RUN_ALONE = """\
import importlib, importlib.metadata, runpy, sys, pytest
name, target, tests = sys.argv[1:]
del sys.argv[1:]
package = importlib.import_module(f"geomops.{name}")
assert package.__file__.startswith(target), package.__file__
assert importlib.metadata.version(f"geomops-{name}") == package.__version__
assert {module.split(".")[1] for module in sys.modules if module.startswith("geomops.")} == {name}
with pytest.raises(SystemExit, match="^0$"):
    runpy.run_module(f"geomops.{name}", run_name="__main__")
sys.exit(pytest.main([tests, "-k", "vectors", "-q", "-p", "no:cacheprovider"]))
"""

RUN_IMPORT_NAME = """\
import glob, importlib, sys, pytest
_, target, tests = sys.argv[1:]
assert all(importlib.import_module(module).__file__.startswith(target) for module in {modules})
sys.exit(pytest.main([*glob.glob(f"{{tests}}/test_*import_name.py"), "-q", "-p", "no:cacheprovider"]))
"""


def run(*command, cwd, **variables):
    environment = {**os.environ, **QUICK, **variables}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout


@pytest.fixture(scope="module", params=PACKAGES)
def package(request):
    return request.param


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A copy of the working tree's packages, with their symlinks and without anything built."""
    for tool in ("pip", "build", "setuptools", "pybind11", "ninja"):
        if not any(metadata.distributions(name=tool)):
            pytest.skip(f"needs {tool}")
    folder = tmp_path_factory.mktemp("sources")
    built = shutil.ignore_patterns("build", "dist", "*.so", "*.egg-info", "__pycache__")
    for name in ("packages", "shared_cuda", "shared_python"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=built)
    for name in ("LICENSE", "conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def git_url(sources):
    if not shutil.which("git"):
        pytest.skip("needs git")
    run("git", "init", cwd=sources)
    run("git", "add", "--all", ":!*.egg-info/*", cwd=sources)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *settings, "commit", "--no-verify", "--message=Sources", cwd=sources)
    return f"git+{sources.as_uri()}"


@pytest.fixture(scope="module")
def distributions(sources, tmp_path_factory):
    """Builds a package's sdist, and a wheel from that, once."""

    @cache
    def build(package):
        folder, project = tmp_path_factory.mktemp(package), sources / "packages" / package
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, project, cwd=folder)
        (sdist,) = folder.glob("*.tar.gz")
        options = ["--no-deps", "--no-cache-dir", "--no-build-isolation"]
        run(sys.executable, "-m", "pip", "wheel", *options, sdist, cwd=folder)
        (wheel,) = folder.glob("*.whl")
        return sdist, wheel

    return build


@pytest.fixture
def sdist(package, distributions):
    return distributions(package)[0]


@pytest.fixture
def wheel(package, distributions):
    return distributions(package)[1]


@pytest.fixture
def install_and_run(sources, tmp_path):
    def check(package, *requirements, script=RUN_ALONE):
        target = tmp_path / "installed"
        options = ["--no-deps", "--no-cache-dir", *ISOLATION, "--target", target]
        run(sys.executable, "-m", "pip", "install", *options, *requirements, cwd=tmp_path)
        # This environment lends its torch. -S keeps out its editable installs, which point into the checkout.
        borrowed = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
        arguments = [package, target, sources / "packages" / package / "tests"]
        path = os.pathsep.join([str(target), *borrowed])
        assert " passed" in run(sys.executable, "-S", "-c", script, *arguments, cwd=tmp_path, PYTHONPATH=path)

    return check


def test_sdist_carries_its_own_shared_code(package, sdist):
    with tarfile.open(sdist) as archive:
        assert all(member.isfile() or member.isdir() for member in archive)
        names = {name.partition("/")[2] for name in archive.getnames()}
    headers = {str(file.relative_to(ROOT)) for file in ROOT.glob("shared_cuda/include/**/*.*")}
    kernels = {f"csrc/{file.name}" for file in ROOT.glob(f"packages/{package}/csrc/*.*")}
    assert headers | kernels | {"LICENSE", "shared_python/building/__init__.py"} <= names


def test_wheel_holds_its_package_and_nothing_else(package, wheel):
    inside = f"geomops/{package}/"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert not [entry.filename for entry in archive.infolist() if entry.external_attr >> 28 == 0o12], "symlinks"
        for file in (ROOT / "shared_python" / "runtime").glob("*.py"):
            assert archive.read(f"{inside}_runtime/{file.name}") == file.read_bytes()
        source = ROOT / "packages" / package / "src"
        for file in source.rglob("*.py"):
            assert str(file.relative_to(source)) in names
        fields = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert {f"{inside}py.typed", f"{inside}_native.pyi", f"{inside}reference.py"} <= set(names)
    assert "geomops/__init__.py" not in names
    assert all(name.startswith((inside, f"geomops_{package}-")) for name in names)
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    requirements = {line.split(": ")[1] for line in fields.splitlines() if line.startswith("Requires-Dist")}
    assert requirements == {"torch>=2.6", "numpy"}


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_wheel_links_no_torch_library(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        (module,) = (archive.extract(name, tmp_path) for name in archive.namelist() if name.endswith(".so"))
    listing = run("readelf", "--wide", "--demangle", "--dynamic", "--dyn-syms", module, cwd=tmp_path)
    assert "NEEDED" in listing
    assert "PyInit__native" in listing
    assert not [word for word in ("libtorch", "libc10", " torch::", " c10::", " at::", "aoti_torch") if word in listing]


def test_runs_when_installed_from_its_sdist(package, wheel, install_and_run):
    install_and_run(package, wheel)


def test_runs_when_installed_from_git(package, git_url, install_and_run):
    install_and_run(package, f"{git_url}#subdirectory=packages/{package}")


@pytest.mark.parametrize("editable", [False, True], ids=["wheel", "editable"])
def test_runs_when_installed_from_a_zip(editable, sources, git_url, install_and_run, tmp_path):
    """Unpacking leaves a text file for each symlink, as a clone without symlinks does."""
    run("git", "archive", "--output", tmp_path / "archive.zip", "HEAD", cwd=sources)
    shutil.unpack_archive(tmp_path / "archive.zip", tmp_path / "unpacked")
    project = tmp_path / "unpacked" / "packages" / ("graphconv" if editable else "spc")
    assert (project / "shared_cuda").is_file()
    if editable:
        options = ["--no-deps", "--no-build-isolation", "--prefix", tmp_path / "prefix", "--ignore-installed"]
        run(sys.executable, "-m", "pip", "install", *options, "--editable", project, cwd=tmp_path)
        report = run(sys.executable, "-m", "geomops.graphconv", cwd=tmp_path, PYTHONPATH=str(project / "src"))
        assert str(project) in report
    else:
        install_and_run("spc", project)


def test_every_package_is_here():
    assert {file.parent.name for file in ROOT.glob("packages/*/pyproject.toml")} == {*PACKAGES, *IMPORT_NAMES}


def test_every_package_has_the_licence():
    licences = {file.with_name("LICENSE").read_text() for file in ROOT.glob("packages/*/pyproject.toml")}
    assert licences == {(ROOT / "LICENSE").read_text()}


@pytest.mark.parametrize("name", IMPORT_NAMES)
def test_an_import_name_is_pure_python_and_needs_only_its_package(name, distributions):
    wheel, source = distributions(name)[1], ROOT / "packages" / name / "src"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        fields = archive.read(next(each for each in names if each.endswith("/METADATA"))).decode()
    assert wheel.name.startswith(f"geomops_{name}-")
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {each for each in names if ".dist-info/" not in each} == {
        *(str(file.relative_to(source)) for file in source.rglob("*.py")),
        *(str(file.relative_to(source)) for file in source.glob("*/py.typed")),
    }
    assert any(each.endswith("/licenses/LICENSE") for each in names)
    (requirement,) = (line for line in fields.splitlines() if "Requires-Dist" in line)
    assert requirement.startswith(f"Requires-Dist: geomops-{IMPORT_NAMES[name][0]}>=")


@pytest.mark.parametrize("origin", ["sdist", "git"])
@pytest.mark.parametrize("name", IMPORT_NAMES)
def test_an_import_name_runs_when_installed(name, origin, distributions, git_url, install_and_run):
    """Beside the wheel that the tests above have built, so that nothing is compiled again."""
    needed, *modules = IMPORT_NAMES[name]
    origins = {"sdist": distributions(name)[1], "git": f"{git_url}#subdirectory=packages/{name}"}
    script = RUN_IMPORT_NAME.format(modules=[*modules, f"geomops.{needed}"])
    install_and_run(name, distributions(needed)[1], origins[origin], script=script)
