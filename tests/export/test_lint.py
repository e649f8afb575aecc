import onnx.parser
import pytest

from edgeseg.export.checks.lint import lint

QUANTISED = """
<ir_version: 9, opset_import: ["": 20]>
g (uint8[1, 2] image) => (float[1, 2] y)
<float s = {0.5}, int8 z = {0}, int8[2, 2] w = {1, 2, 3, 4}, float[2] ws = {0.1, 0.2},
 int8[2] wz = {0, 0}>
{
    x = Cast <to = 1> (image)
    q = QuantizeLinear (x, s, z)
    d = DequantizeLinear (q, s, z)
    dw = DequantizeLinear <axis = 1> (w, ws, wz)
    y = MatMul (d, dw)
}
"""
LAST = "y = MatMul (d, dw)"


def test_a_sound_graph_has_no_problems():
    assert lint(onnx.parser.parse_model(QUANTISED)) == []


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"": 20', '"": 21', "opset 21"),
        ("axis = 1", "axis = 0", "axis other than the output channels"),
        ("int8 z", "uint8 z", "zero point"),
        ("z = {0}", "z = {3}", "zero point"),
        ("{0.5}", "{0.0}", "not positive"),
        ("(x, s, z)", "(x, ws, wz)", "per channel on an activation"),
        ("float s", "double s", "not valid ONNX"),
        ("uint8[1, 2]", "uint8[n, 2]", "not static"),
        ("MatMul (d, dw)", "Add (d, x)", "must stay in floating point"),
        ("x = Cast <to = 1> (image)", "t = Abs (image) x = Cast <to = 1> (t)", "uses uint8"),
        (LAST, f"a = ArgMax (x) u = Cast <to = 2> (a) {LAST}", "uses uint8"),
        (LAST, f"n = Shape (x) {LAST}", "shape arithmetic"),
        (LAST, f"r = Sqrt (x) {LAST}", "split LayerNorm"),
        (LAST, "m = MatMul (d, dw) y = Softmax (m)", "between two MatMuls"),
        (LAST, f'r = Resize <antialias = 1, mode = "linear"> (x, , ws) {LAST}', "antialiased"),
    ],
)
def test_each_fault_is_found(old, new, problem):
    assert old in QUANTISED
    problems = lint(onnx.parser.parse_model(QUANTISED.replace(old, new)))
    assert any(problem in line for line in problems), problems
