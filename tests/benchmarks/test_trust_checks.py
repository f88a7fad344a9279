import json

import finetune
from benchmarks import trust
from tests import tiny


def test_the_checks_run_on_the_unseen_rows(backbone, tmp_path, capsys):
    rows = tiny.labelled(160, longest=60)
    run = finetune.probe(rows[:100], "text", "grade", id="id", out=tmp_path / "run", **{"model.backbone": backbone()})
    rows[90:].to_csv(table := tmp_path / "holdout.csv", index=False)
    capsys.readouterr()
    trust.main([str(run.path), str(table), "--others", f"{table}:topic"])
    found = json.loads(capsys.readouterr().out)
    assert found["intervals"]["covered"]["all"] == finetune.evaluate(run, rows[100:]).coverage["covered"][0]
    assert found["novelty"]["AUC"]["random letters"] > 0.9 and 0 < found["slices"]["false alarms"] < 0.15
    assert found["labels"]["one label set to any other value"]["precision"] > 0.5
    assert found["reasons"]["signed drop"]["highest"] > found["reasons"]["signed drop"]["random"]
