"""Sphinx's settings, for `nox -s docs`.

The source folder is the repository's root, so that a link between two Markdown files works on the site as it does in
the repository.
"""

import sys
from pathlib import Path

from sphinx.application import Sphinx

DOCS = Path(__file__).resolve().parent
PACKAGES = sorted(folder.parent for folder in DOCS.parent.glob("packages/*/csrc"))
sys.path[:0] = [str(package / "src") for package in PACKAGES]

project = html_title = "geomops"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "docs/api/*.rst", "packages/*/README.md"]
exclude_patterns = [".*", "packages/*/csrc", "packages/*/shared_*", "packages/*/src", "packages/*/build"]
myst_heading_anchors = 3
highlight_language = "text"

# Reading docstrings needs no compiler.
autodoc_mock_imports = [f"geomops.{package.name}._native" for package in PACKAGES]
autodoc_default_options = {
    "members": True,
    "inherited-members": "Module,Sequential,BatchNorm1d,_BatchNorm,_NormBase,Enum,int,tuple",
    "exclude-members": "extra_repr,coords,coords_key,coords_man,feats",  # the last four only raise an error
}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
napoleon_use_rtype = False
default_role = "py:obj"
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_extra_path = ["site/index.html"]
html_show_copyright = False


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    """The README is the front page. Its table of contents is kept apart, since only Sphinx can show it."""
    if page == root_doc:
        source[0] += "\n" + (DOCS / "site" / "contents.txt").read_text(encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
