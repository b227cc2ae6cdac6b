import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def reference():
    """Other people's data and answers, which the project does not hold."""
    folder = Path(os.environ.get("OIDET_REFERENCE_DATA", ROOT.parent / "shared")).resolve()
    if not (folder / "scoring").is_dir() and not (folder / "mmdet-parity").is_dir():
        pytest.skip(f"no reference data in {folder}; set OIDET_REFERENCE_DATA")
    return folder
