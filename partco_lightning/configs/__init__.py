"""The bundled recipes."""

from pathlib import Path

CONFIGS = Path(__file__).parent
