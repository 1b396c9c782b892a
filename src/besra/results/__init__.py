"""Write detections in formats that other tools read, so that an interrupted job's output stays valid."""

from besra.results.job import FORMATS, Format, save

__all__ = ["FORMATS", "Format", "save"]
