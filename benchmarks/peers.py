"""Other projects' code that benchmarks compare with, installed without its dependencies."""

import subprocess
import sys
from pathlib import Path

_PEERS = Path(__file__).parent / ".peers"


def install_peer(requirement: str) -> Path:
    """Install `name==version` into a folder of its own, once, and return that folder."""
    folder = _PEERS / requirement.replace("==", "-")
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(folder), requirement], check=True)
    return folder
