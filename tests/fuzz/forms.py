"""Other forms of a model, which must all compile to the same results."""

import random

import onnx
from onnx import AttributeProto, helper

from commands import opt
from onnx_strata.dialects.onnx_protos import values_read

SIMPLIFY = "inline-functions,fold-constants,simplify-shapes,merge-affine,fold-scales,fuse-log-sum-exp"


def with_function(model, rng, kept):
    """Moves a run of nodes into a function. Some attributes are then the call's, and some the function's defaults."""
    nodes, name = list(model.graph.node), f"f{len(model.functions)}"
    start = rng.randrange(len(nodes))
    end = rng.randint(start + 1, len(nodes))
    made = [value for node in nodes[start:end] for value in node.output if value]
    read = dict.fromkeys(value for node in nodes[start:end] for value in values_read(node) if value not in ["", *made])
    wanted = {*kept, made[-1], *(value for node in nodes[end:] for value in values_read(node))}
    call = helper.make_node(name, read, [value for value in made if value in wanted], domain="local")
    function = helper.make_function("local", name, call.input, call.output, nodes[start:end], model.opset_import)
    for place, attribute in enumerate(each for node in function.node for each in node.attribute):
        if attribute.type != AttributeProto.GRAPH and rng.random() < 0.5:
            given = (call.attribute if (passed := rng.random() < 0.5) else function.attribute_proto).add()
            given.CopyFrom(attribute)
            given.name = f"a{place}"
            function.attribute.extend([given.name] * passed)
            attribute.CopyFrom(AttributeProto(name=attribute.name, ref_attr_name=given.name, type=attribute.type))
    model.functions.append(function)
    del model.graph.node[:]
    model.graph.node.extend([*nodes[:start], call, *nodes[end:]])


def in_functions(model, kept):
    """With nested calls, and its nodes in any order. The values in `kept` stay in the main graph."""
    model, rng = onnx.load_from_string(model.SerializeToString()), random.Random(len(model.graph.node))
    model.opset_import.append(helper.make_opsetid("local", 1))
    for _ in range(3):
        with_function(model, rng, {*kept, *(y.name for y in model.graph.output)})
    model.graph.node.sort(key=lambda _: rng.random())
    return model


def with_blanks(model):
    """Each optional output that a node leaves out is there, with a blank name."""
    model = onnx.load_from_string(model.SerializeToString())
    for node in (node for node in model.graph.node if not node.domain):
        version = next(each.version for each in model.opset_import if not each.domain)
        schema = onnx.defs.get_schema(node.op_type, version)
        left_out = schema.outputs[len(node.output) :]
        node.output.extend("" for formal in left_out if formal.option == schema.FormalParameterOption.Optional)
    return model


def exported(model):
    """Simplified at the `onnx` level with its dimensions open, and written back."""
    return onnx.load_from_string(opt("-p", SIMPLIFY, "--emit=onnx", stdin=model.SerializeToString()).ok().data)


def survives_printing(model, flags, share):
    """Whether the C is the same when the IR is printed and read back after this share of the passes."""
    passes, data = opt("--print-pipeline", *flags).ok().out.splitlines(), model.SerializeToString()
    first, second = passes[: (cut := round(share * len(passes)))], passes[cut:]
    half = opt("-p", ",".join(first), *flags, stdin=data).ok().data
    whole = opt("-p", ",".join(passes), *flags, "--emit=c", stdin=data).ok().data
    return opt("-p", ",".join(second), "--emit=c", stdin=half).ok().data == whole
