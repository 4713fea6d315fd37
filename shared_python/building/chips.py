"""Which code to generate, from TORCH_CUDA_ARCH_LIST or the GPUs that are present."""

from __future__ import annotations

import os
import re
import sys

from .toolkit import CPU_ONLY, Toolkit, output_of

OLDEST_CHIP = 75
DEFAULT_CHIPS = "7.5 8.0+PTX 9.0"
# As in torch.utils.cpp_extension.
FAMILIES = {
    "kepler+tesla": "3.7",
    "kepler": "3.5+PTX",
    "maxwell+tegra": "5.3",
    "maxwell": "5.0 5.2+PTX",
    "pascal": "6.0 6.1+PTX",
    "volta+tegra": "7.2",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere+tegra": "8.7",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell+tegra": "11.0",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def chips_present() -> str:
    """The compute capabilities of this machine's GPUs, such as "9.0"."""
    return " ".join(re.findall(r"\d+\.\d", output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")))


def _warn(message: str) -> None:
    print(f"geomops: warning: {message}", file=sys.stderr)


def _entries() -> list[str]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if listed.lower() in ("", "native"):
        listed = chips_present() or DEFAULT_CHIPS
    return [entry for word in re.findall(r"[^;,\s]+", listed) for entry in FAMILIES.get(word.lower(), word).split()]


def architectures(toolkit: Toolkit) -> list[str]:
    """nvcc's names for the code to generate: sm_90a for machine code, compute_80 for PTX."""
    entries, names = _entries(), set()
    for entry in entries:
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if not match:
            raise RuntimeError(f"TORCH_CUDA_ARCH_LIST has {entry!r}, expected entries such as 8.6, 9.0+PTX or Ampere")
        number = int(match[1] + match[2])
        if number < OLDEST_CHIP:
            _warn(f"leaving out sm_{number}, since sm_{OLDEST_CHIP} is the oldest supported")
        elif number not in toolkit.chips:
            # The driver compiles older PTX for a newer chip, the first time that it runs.
            newest = max(each for each in toolkit.chips if each < number)
            _warn("CUDA {}.{} does not know ".format(*toolkit.version) + f"sm_{number}, so it gets sm_{newest}'s PTX")
            names.add(f"compute_{newest}")
        else:
            names.add(f"sm_{number}{'a' if number == 90 else match[3]}")
            if match[4]:
                names.add(f"compute_{number}")
    if not names:
        raise RuntimeError(f"the GPUs are {' '.join(entries)}, expected 7.5 or later; {CPU_ONLY}")
    return sorted(names)
