from runpy import run_path

from setuptools import setup

setup(**run_path("shared_python/extension.py")["setup_arguments"]("correlation"))
