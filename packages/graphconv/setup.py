import sys
from importlib import import_module
from pathlib import Path

from setuptools import setup

# An sdist has its own copy of this folder, and a checkout a symlink, unless a zip or git has flattened that.
sys.path.insert(0, "shared_python" if Path("shared_python").is_dir() else "../../shared_python")
setup(**import_module("building").setup_arguments("graphconv"))
