"""How small an error karat rejects, beside the error of an honest kernel: `python -m karat.sharpness`.

docs/sharpness.md has the method and the table.
"""

from karat.sharpness.measure import Measurement, measure
from karat.sharpness.rows import Row, select_rows

__all__ = ["Measurement", "Row", "measure", "select_rows"]
