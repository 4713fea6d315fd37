from runpy import run_path

from setuptools import setup

setup(**run_path("shared_cuda/extension.py")["setup_arguments"]("sparsetensor"))
