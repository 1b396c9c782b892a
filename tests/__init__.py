"""The directories mirror besra's packages."""

import os
from pathlib import Path

from besra.zoo import MODELS

ROOT_DIRECTORY = Path(__file__).resolve().parents[1]

# Disable downloads, in the fuzzers too. A test that needs one substitutes a mock on loopback.
os.environ["HF_HUB_OFFLINE"] = "1"
MODELS.update({name: x._replace(url=f"disabled-in-tests:///{x.path.name}") for name, x in MODELS.items()})
