"""Every task in the repository: ``nox --list`` names them. Arguments go after ``--``, package names first.

Sessions share one environment, ``.nox/env``, which they set up as needed. Packages are installed there as
editable, so a second run compiles only what changed. CUDA is built when a GPU is present, unless GEOMOPS_CUDA (0 or 1)
says otherwise; if there is no nvcc then, NVIDIA's is installed from PyPI.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["tests", "lint"]

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".nox" / "env"
PACKAGES = sorted(file.parent.name for file in ROOT.glob("packages/*/pyproject.toml"))
COMPILED = [name for name in PACKAGES if (ROOT / "packages" / name / "csrc").is_dir()]  # the rest are pure Python
NEEDS = {
    "minkowskiengine": ["sparsetensor"],
    "spatial_correlation_sampler": ["correlation"],
    "spconv": ["sparsetensor"],
    "torch_scatter": ["scatter"],
}

TORCH_FOR_CPU, TORCH_FOR_GPU = "torch==2.13.0", "torch==2.11.0"  # the version tested on each
TORCH_RANGE = ["torch==2.6.0", "torch==2.16.0"]  # the oldest that is supported, and the newest that is tested
OLDEST_DRIVER = 580  # that torch, and this compiler, are CUDA 13
COMPILER = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.0.2"
BUILD_TOOLS = ["setuptools>=77", "pybind11>=2.13", "ninja>=1.11", "build"]
TEST_TOOLS = ["pytest>=8", "pytest-xdist"]
TEST_LIBRARIES = {"scatter": ["onnx", "onnxruntime", "onnxscript"], "torch_scatter": ["torch-geometric"]}
EXAMPLE_LIBRARIES = ["charset-normalizer", "laspy[lazrs]", "matplotlib", "plyfile", "pypcd4", "tqdm"]
LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "clang-format==23.1.5", "nox"]
DOCUMENTERS = ["sphinx>=8.1,<10", "myst-parser>=4,<6", "furo==2025.12.19"]

COMPILE = """\
import ctypes, pathlib, shutil, sys
sys.path.insert(0, "shared_python")
module = __import__("building").build(*map(pathlib.Path, sys.argv[1:3]))
"""
# Loading the module finds the undefined symbols that linking a shared library lets through.
COMPILE_AND_LOAD = COMPILE + "ctypes.CDLL(str(module))"
COMPILE_AND_COPY = COMPILE + "shutil.copy(module, sys.argv[3])"

OLDER_CHIPS = ["8.0+PTX", "7.5+PTX"]
KERNEL_PATHS = ROOT / "tests_integration" / "kernel_paths.py"


@cache
def gpu_driver() -> int | None:
    """The major version of the NVIDIA driver, or None without a GPU."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return int(subprocess.run(query, capture_output=True, text=True, check=True).stdout.split(".")[0])
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def with_needs(packages: list[str]) -> list[str]:
    return list(dict.fromkeys(each for name in packages for each in [*NEEDS.get(name, []), name]))


def libraries_for(names: list[str]) -> list[str]:
    """What only the tests of these packages import."""
    return [library for name in names for library in TEST_LIBRARIES.get(name, [])]


@dataclass
class Environment:
    """A virtual environment, with the variables that builds in it need."""

    session: nox.Session
    variables: dict[str, str]
    folder: Path = ENVIRONMENT

    def create(self) -> None:
        if not (self.folder / "bin" / "pip").exists() or not (self.folder / "bin" / "python").exists():
            self.session.run(sys.executable, "-m", "virtualenv", "--quiet", "--clear", self.folder)

    def python(self, *arguments: str | Path, label: str | None = None) -> None:
        if label:
            self.session.log(label)
        self.session.run(self.folder / "bin" / "python", *arguments, env=self.variables, log=not label)

    def require(self, *requirements: str) -> None:
        label = f"Installing what is missing of: {' '.join(requirements)} (torch is a large download, once)"
        self.python("-m", "pip", "install", "--quiet", *requirements, label=label)

    def install(self, packages: list[str]) -> None:
        for number, package in enumerate(needed := with_needs(packages), 1):
            editable = ["--no-build-isolation", "--no-deps", "--editable", str(ROOT / "packages" / package)]
            label = f"Building geomops-{package} ({number} of {len(needed)})"
            label += ": a minute or more, the first time only" if package in COMPILED else ""
            self.python("-m", "pip", "install", "--quiet", *editable, label=label)

    def build(self, packages: list[str], folder: str, *options: str) -> None:
        for package in packages:
            self.python("-m", "build", "--no-isolation", "--outdir", folder, f"packages/{package}", *options)

    def build_apart(self, folder: Path, packages: list[str], how: str) -> Path:
        """Builds into a copy of the packages, for PYTHONPATH, and leaves the other sessions' builds alone."""
        copy, built = folder / "packages", shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
        shutil.rmtree(copy, ignore_errors=True)
        for package in PACKAGES:
            shutil.copytree(ROOT / "packages" / package / "src", copy, ignore=built, dirs_exist_ok=True)
        for package in packages:
            folders = [ROOT / "packages" / package / "csrc", folder / "objects" / package, copy / "geomops" / package]
            self.python("-c", COMPILE_AND_COPY, *folders, label=f"Compiling geomops-{package} {how}")
        return copy

    def pytest(self, *arguments: str | Path) -> None:
        # Workers share the cores, where OpenMP threads that spin while idle would starve each other.
        self.variables["OMP_WAIT_POLICY"] = "PASSIVE"
        self.python("-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", *arguments)

    def provide_nvcc(self) -> None:
        """Installs the compiler unless the build will find one."""
        home = os.environ.get("CUDA_HOME")
        if any(map(shutil.which, [f"{home}/bin/nvcc" if home else "nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"])):
            return
        # A folder of its own, so that its version need not agree with the CUDA libraries that torch pins.
        folder = ROOT / ".nox" / f"cuda-{COMPILER.split('==')[1]}"
        if not (folder / "complete").exists():
            self.python("-m", "pip", "install", "--quiet", "--upgrade", "--target", folder, COMPILER)
            (folder / "complete").touch()
        self.variables["CUDA_HOME"] = str(folder / "nvidia" / "cu13")


def prepare(session: nox.Session, *extras: str, builds: bool = True) -> Environment:
    """Creates or completes the shared environment."""
    if sys.platform == "win32":
        session.error("geomops does not build on native Windows: run this inside WSL 2 (`wsl --install`)")
    if sys.version_info < (3, 10):  # noqa: UP036
        session.error(f"geomops needs Python 3.10 or later, and nox runs on {sys.version.split()[0]}")
    if builds and not os.environ.get("CXX") and not shutil.which("c++"):
        session.error("No C++ compiler was found: install one (on Debian or Ubuntu, apt-get install g++), or set CXX")
    if builds and not Path(sysconfig.get_path("include", scheme="posix_prefix"), "Python.h").exists():
        session.error("Python's headers are missing: install them (on Debian or Ubuntu, apt-get install python3-dev)")
    driver = gpu_driver()
    gpu = driver is not None and driver >= OLDEST_DRIVER
    if driver and not gpu:
        session.warn(
            f"Using the CPU: the pinned torch needs NVIDIA driver {OLDEST_DRIVER} or later, and this one is {driver}. "
            "To use the GPU, run `pip install ./packages/NAME` beside a CUDA 12 torch and nvcc."
        )

    variables = {
        "PATH": f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "GEOMOPS_CUDA": os.environ.get("GEOMOPS_CUDA") or str(int(gpu)),
    }
    environment = Environment(session, variables)
    environment.create()
    environment.require(TORCH_FOR_GPU if gpu else TORCH_FOR_CPU, "numpy", *BUILD_TOOLS, *extras)
    if variables["GEOMOPS_CUDA"] == "0":
        variables["CUDA_VISIBLE_DEVICES"] = ""  # or torch would offer a GPU that the packages cannot use
    elif builds:
        environment.provide_nvcc()
    return environment


def split_arguments(session: nox.Session, names: list[str] = PACKAGES) -> tuple[list[str], list[str]]:
    """The names that the session's arguments start with, and the options after them."""
    chosen = list(takewhile(lambda argument: not argument.startswith("-"), session.posargs))
    for name in chosen:
        if name not in names:
            session.error(f"{name!r} is not one of {', '.join(names)}")
    return chosen, session.posargs[len(chosen) :]


@nox.session
def demo(session: nox.Session) -> None:
    """Take a scan through all five packages, and draw and time them: -- [FILE] [--help]."""
    environment = prepare(session, *EXAMPLE_LIBRARIES)
    environment.install(COMPILED)
    session.chdir(session.invoked_from)
    environment.python(ROOT / "examples" / "demo.py", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, on the GPU too if there is one: -- [PACKAGE ...] [pytest options]."""
    folders = {name: f"packages/{name}/tests" for name in PACKAGES}
    folders |= {name: f"{name}/tests" for name in ("shared_cuda", "shared_python", "examples", "benchmarks")}
    chosen, options = split_arguments(session, list(folders))
    chosen = chosen or list(folders)
    environment = prepare(session, *TEST_TOOLS, *EXAMPLE_LIBRARIES, *libraries_for(chosen))
    environment.install([name for name in PACKAGES if {name, "examples", "benchmarks"} & set(chosen)])
    environment.pytest(*(folders[name] for name in chosen), *options)


@nox.session
def integration(session: nox.Session) -> None:
    """Test the packages together, and installed from sdists and git: -- [pytest options]."""
    environment = prepare(session, *TEST_TOOLS, *EXAMPLE_LIBRARIES)
    environment.install(PACKAGES)
    environment.pytest("--dist=loadfile", "tests_integration", *session.posargs)  # a file's tests share their builds


@nox.session
def compatibility(session: nox.Session) -> None:
    """Test one wheel under both the oldest and the newest torch: -- [PACKAGE ...] [pytest options]."""
    chosen, options = split_arguments(session)
    builder = prepare(session)
    with tempfile.TemporaryDirectory() as folder:
        builder.build(with_needs(chosen or PACKAGES), folder)
        for torch in TORCH_RANGE:
            environment = Environment(session, builder.variables, ROOT / ".nox" / torch.replace("==", "-"))
            environment.create()
            environment.require(torch, "numpy", *TEST_TOOLS, *libraries_for(chosen or PACKAGES))
            wheels = sorted(Path(folder).glob("*.whl"))
            environment.python("-m", "pip", "install", "--quiet", "--no-deps", "--force-reinstall", *wheels)
            environment.pytest(*(f"packages/{name}/tests" for name in chosen or PACKAGES), *options)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and types with ruff, clang-format and mypy."""
    environment = prepare(session, *LINTERS, *EXAMPLE_LIBRARIES, builds=False)
    environment.variables["MYPYPATH"] = os.pathsep.join(f"packages/{name}/src" for name in PACKAGES)
    folders = [ROOT / "shared_cuda", *ROOT.glob("packages/*/csrc")]
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in (".h", ".cuh", ".cpp", ".cu")]
    checks = {"ruff check": [], "ruff format --check": [], "clang-format --dry-run --Werror": files, "mypy": []}
    failed = []
    for check, paths in checks.items():
        tool, *options = check.split()
        session.log(check)
        try:
            session.run(ENVIRONMENT / "bin" / tool, *options, *paths, env=environment.variables, log=False)
        except nox.command.CommandFailed:
            failed.append(check)
    if failed:
        session.error(f"Failed: {'; '.join(failed)}")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into .nox/docs, with warnings as errors: -- [sphinx-build options]."""
    environment = prepare(session, *DOCUMENTERS, builds=False)
    site = ROOT / ".nox" / "docs"
    options = ["--fail-on-warning", "--fresh-env", "--quiet", "--conf-dir", "docs", *session.posargs]
    environment.python("-m", "sphinx", *options, ROOT, site)
    session.log(f"Open {site / 'index.html'}")


@nox.session
def cuda(session: nox.Session) -> None:
    """Compile the CUDA code, which needs no GPU: -- [PACKAGE ...] [CHIP ...], such as 8.6 (default: 9.0)."""
    packages = [argument for argument in session.posargs if argument in COMPILED]
    chips = [argument for argument in session.posargs if argument not in PACKAGES]
    if session.posargs and not packages and not chips:
        session.error(f"Only these have CUDA code: {', '.join(COMPILED)}")
    environment = prepare(session)
    environment.provide_nvcc()
    wanted = " ".join(chips) or os.environ.get("TORCH_CUDA_ARCH_LIST") or "9.0"
    environment.variables |= {"GEOMOPS_CUDA": "1", "TORCH_CUDA_ARCH_LIST": wanted}
    for package in packages or COMPILED:
        folders = [ROOT / "packages" / package / "csrc", ROOT / ".nox" / "objects" / package]
        environment.python("-c", COMPILE_AND_LOAD, *folders, label=f"Compiling geomops-{package} for {wanted}")


@nox.session
def older_chips(session: nox.Session) -> None:
    """Test the code of older chips on a newer GPU, whose driver compiles its PTX: -- [PACKAGE ...] [pytest options]."""
    chosen, options = split_arguments(session, COMPILED)
    environment = prepare(session, *TEST_TOOLS)
    if environment.variables["GEOMOPS_CUDA"] != "1" or not gpu_driver():
        session.error("This needs an NVIDIA GPU")
    for chips in OLDER_CHIPS:
        environment.variables["TORCH_CUDA_ARCH_LIST"] = chips
        copy = environment.build_apart(ROOT / ".nox" / chips, chosen or COMPILED, f"for {chips}")
        environment.variables |= {"PYTHONPATH": str(copy), "CUDA_CACHE_MAXSIZE": str(1 << 32)}
        environment.pytest(*(f"packages/{name}/tests" for name in chosen or COMPILED), "-k", "cuda", *options)


@nox.session
def sanitize(session: nox.Session) -> None:
    """Run every CUDA kernel under compute-sanitizer, which needs a GPU: -- [PACKAGE ...] [--coverage]."""
    chosen, options = split_arguments(session, COMPILED)
    if not gpu_driver() or not shutil.which("compute-sanitizer"):
        session.error("This needs an NVIDIA GPU, and the CUDA toolkit's compute-sanitizer on the PATH")
    environment = prepare(session)
    environment.install(chosen or COMPILED)
    variables = environment.variables | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # a cached block hides overruns
    ours = ["--kernel-name", "kns=geomops"]
    for package in chosen or COMPILED:
        # initcheck must watch torch's kernels too, or it takes their results for unwritten.
        for tool in (["memcheck", *ours], ["racecheck", *ours], ["initcheck"]):
            program = [str(ENVIRONMENT / "bin" / "python"), str(KERNEL_PATHS), package, "--device", "cuda"]
            session.run("compute-sanitizer", "--error-exitcode", "1", "--tool", *tool, *program, env=variables)
        if options:  # --coverage lists the kernels that never ran, and only sm_90 runs them all
            environment.python(KERNEL_PATHS, package, *options)


@nox.session
def asan(session: nox.Session) -> None:
    """Run the CPU code under GCC's address and undefined-behaviour sanitizers: -- [pytest options]."""
    environment = prepare(session, *TEST_TOOLS)
    checks = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    flags = {"CXXFLAGS": f"-O1 -g1 -fno-omit-frame-pointer {checks}", "LDFLAGS": checks}
    environment.variables |= {"GEOMOPS_CUDA": "0", "CUDA_VISIBLE_DEVICES": "", **flags}
    copy = environment.build_apart(ROOT / ".nox" / "asan", COMPILED, "with the sanitizers")

    # Python loads neither library by itself, and without the second, ASan aborts at the first C++ exception.
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    queries = [[*compiler, f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so")]
    environment.variables |= {
        "PYTHONPATH": str(copy),
        "LD_PRELOAD": " ".join(subprocess.check_output(query, text=True).strip() for query in queries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    for package in COMPILED:
        environment.python(KERNEL_PATHS, package, "--device", "cpu")
    files = [f"tests_integration/test_{topic}.py" for topic in ("hard_inputs", "limits", "threads")]
    environment.python("-m", "pytest", "--capture=sys", *files, *session.posargs)  # or a report dies with its process


@nox.session
def build(session: nox.Session) -> None:
    """Build sdists, and wheels from them, into dist/: -- [PACKAGE ...] [--sdist]."""
    chosen, options = split_arguments(session)
    prepare(session).build(chosen or PACKAGES, "dist", *options)


@nox.session
def bench(session: nox.Session) -> None:
    """Time the packages beside plain PyTorch: -- [PACKAGE or lookup ...] [--data FOLDER] [--help]."""
    timed = sorted(file.stem.removeprefix("bench_") for file in ROOT.glob("benchmarks/bench_*.py"))
    chosen, options = split_arguments(session, timed)
    if len(chosen or timed) > 1 and any(option.startswith("--json") for option in options):
        session.error("--json holds one package's figures: name one, as in `nox -s bench -- scatter --json FILE`")
    environment = prepare(session)
    environment.install(["correlation" if name == "lookup" else name for name in chosen or timed])
    session.chdir(session.invoked_from)
    for package in chosen or timed:
        environment.python(ROOT / "benchmarks" / f"bench_{package}.py", *options)
