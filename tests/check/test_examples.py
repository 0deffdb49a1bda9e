"""The examples find the mistakes that they are about."""

from examples import custom_op, dropped_bias, wrong_line


def test_dropped_bias(tmp_path):
    reports = dropped_bias.main(quick=True, out=tmp_path)
    culprit = reports["slipped"].culprit
    assert (culprit.argument, culprit.mistake) == ("params['b1']", "unused in forward")
    assert [row.verdict for row in reports["slipped"].rows] == ["ok", "wrong", "ok", "ok"]
    assert reports["mended"].verdict == "ok"


def test_custom_op(tmp_path):
    reports = custom_op.main(quick=True, out=tmp_path)
    culprit = reports["wrong"].culprit
    assert (culprit.op, culprit.mistake) == ("snake", "upstream gradient ignored")
    assert reports["mended"].verdict == "ok"
    assert "snake" in (tmp_path / "custom_op.svg").read_text()


def test_wrong_line(tmp_path):
    reports = wrong_line.main(quick=True, out=tmp_path)
    culprit = reports["wrong"].culprit
    assert (culprit.line, culprit.expression) == ("dz1 = da1 * (1 - a1)", "da1 * (1 - a1 ** 2)")
    assert (reports["mended"].verdict, reports["mended"].unchecked) == ("ok", ["x"])
    assert "gradient of z1" in (tmp_path / "wrong_line.html").read_text()
