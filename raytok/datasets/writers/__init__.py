"""One file for each kind of output. A new format is a new file and a line in this table."""

from raytok.datasets.writers.megatron import MEGATRON
from raytok.datasets.writers.nanotron import NANOTRON
from raytok.datasets.writers.tables import ARROW, PARQUET
from raytok.datasets.writers.writer import Format

FORMATS: dict[str, Format] = {
    "parquet": PARQUET,
    "arrow": ARROW,
    "megatron": MEGATRON,
    "nanotron": NANOTRON,
}
