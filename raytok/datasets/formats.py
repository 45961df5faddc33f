"""The formats. A new one is a file in `readers/` or `writers/`, and a line here.

That file is imported only when it is needed, so that `raytok --help` does not wait for PyArrow.
"""

from typing import NamedTuple


class FileFormat(NamedTuple):
    code: str
    """Its reader or its writer, as `module:name`."""
    extensions: tuple[str, ...]


INPUT_FORMATS = {
    "parquet": FileFormat("parquet:PARQUET", (".parquet", ".pq")),
    "arrow": FileFormat("arrow:ARROW", (".arrow", ".arrows", ".feather", ".ipc")),
    "jsonl": FileFormat("jsonl:JSONL", (".jsonl", ".ndjson", ".json")),
    "csv": FileFormat("delimited:CSV", (".csv",)),
    "tsv": FileFormat("delimited:TSV", (".tsv", ".tab")),
    "text": FileFormat("text:TEXT", (".txt", ".text")),
}
TABLE_FORMATS = {
    "parquet": FileFormat("tables:PARQUET", (".parquet",)),
    "arrow": FileFormat("tables:ARROW", (".arrow",)),
}
"""They can hold more than ids."""
OUTPUT_FORMATS = TABLE_FORMATS | {
    "megatron": FileFormat("megatron:MEGATRON", (".bin", ".idx")),
    "nanotron": FileFormat("nanotron:NANOTRON", (".ds", ".ds.index", ".ds.metadata")),
}
