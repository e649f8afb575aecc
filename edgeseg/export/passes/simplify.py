"""Fold constants, and merge neighbouring changes of layout.

Before: the graph computes its shapes, and has Transposes and Reshapes that follow each other.
After: every constant is a weight, and no two of either kind are neighbours.
"""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

# The only ones of onnxscript's that apply to our graphs. Trying the rest takes a third of a trace.
RULES = (
    rules.transpose_transpose_rule,
    rules.no_op_transpose_rule,
    rules.reshape_reshape_rule,
    rules.remove_optional_bias_from_conv_rule,
)
ANY_SIZE = 2**31


def simplify_graph(model: ir.Model) -> None:
    common.InlinePass()(model)
    for _ in range(2):  # A merge leaves more to fold, and to merge.
        optimizer.fold_constants(
            model, onnx_shape_inference=True, input_size_limit=ANY_SIZE, output_size_limit=ANY_SIZE
        )
        rewriter.rewrite(model, RULES)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.DeduplicateHashedInitializersPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    common.NameFixPass()(model)
