from benchmarks import corpus


def test_the_stages_are_timed_apart_and_together(tmp_path):
    run, source = corpus.make_inputs(tmp_path, "toy-roberta", None, 6)
    (found,) = corpus.overlap(run, source, [1.5])
    slowest = max(found[stage] for stage in ("read", "tokenise", "score", "write"))
    assert found["over the slowest stage"] == found["whole job"] / slowest
    assert (tmp_path / "scores.csv").read_text() == (tmp_path / "apart.csv").read_text()
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 7
    assert set(corpus.short(run, calls=1)) == {"loaded run, ms", "bare forward pass, ms", "ratio"}
