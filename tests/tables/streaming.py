from finetune.tables.rows import _Reader


def stream_rows(source, data, chunk_rows=10_000, labelled=False):
    """A table's checked rows, in chunks small enough to show what is lost between two."""
    reader = _Reader(data, "required" if labelled else "none", (), ())
    return (frame for _, frame in reader.read(source, chunk_rows, limited=False))
