"""A package reaches the shared folders by symlinks, which a zip, or a clone without symlinks, turns into text files."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # of the checkout, or of an sdist, which holds copies


def restore_links(project: Path, package: str) -> None:
    """Puts back each link that the package in the folder `project` lacks, as a copy if links cannot be made."""
    targets = {
        "shared_cuda": "shared_cuda",
        "shared_python": "shared_python",
        f"src/geomops/{package}/_runtime": "shared_python/runtime",
    }
    if (project / "csrc" / "engine.cpp").exists():
        targets[f"src/geomops/{package}/engine"] = "shared_python/engine"
    for name, target in targets.items():
        link = project.resolve() / name
        if link.is_dir():
            continue
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(os.path.relpath(ROOT / target, link.parent), target_is_directory=True)
        except OSError:
            shutil.copytree(ROOT / target, link)
