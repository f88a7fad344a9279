from dataclasses import replace

from finetune.tables.rows import stream_pieces


def stream_rows(source, data, chunk_rows=10_000, labelled=False):
    """The frames of `stream_pieces`. With `labelled`, it reads the targets as further numbers."""
    numeric = data.targets if labelled else []
    pieces = stream_pieces(source, replace(data, targets=[]), extra=[], numeric=numeric, keep=[], chunk_rows=chunk_rows)
    return (frame for _, frame in pieces)
