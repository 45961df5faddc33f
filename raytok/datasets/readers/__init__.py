"""One reader for each input format. A new format is a new file and a line in this table."""

from raytok.datasets.readers.arrow import ArrowReader
from raytok.datasets.readers.delimited import DelimitedReader
from raytok.datasets.readers.jsonl import JsonlReader
from raytok.datasets.readers.parquet import ParquetReader
from raytok.datasets.readers.reader import Reader
from raytok.datasets.readers.text import TextReader

READERS: dict[str, Reader] = {
    "parquet": ParquetReader(),
    "arrow": ArrowReader(),
    "jsonl": JsonlReader(),
    "csv": DelimitedReader(","),
    "tsv": DelimitedReader("\t"),
    "text": TextReader(),
}
