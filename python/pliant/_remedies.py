"""What a user can do about each cause of a fallback."""

import re

# The first whose pattern is found in the cause applies.
REMEDIES = {
    "recompile_limit|out of date": "Pass what keeps changing as a tensor or a number, or raise "
    "recompile_limit. pliant.explain says what each trace was captured for.",
    "only this call runs eagerly": "Nothing need be done, unless a first call must be compiled: "
    "then call the original once before it.",
    "compiling is forbidden|the stance is": "Warm the function up with such a call first.",
    "PLIANT_CUDA": "Set that before pliant is imported, or move the tensors to the CPU.",
    "torch.func transform is active": "Compile a function that applies the transform, and leave "
    "any dispatch mode or tracer before the call.",
    "anomaly detection|node creation hook|debugger": "Calls are compiled again once that is over.",
    "torch.compiler.disable": "The code around it is compiled. Remove the decorator to have it "
    "compiled too.",
    "a tensor is (sparse|quantized|nested|oneDNN)": "Use a dense or a jagged tensor there, or keep "
    "that line out of the compiled function.",
    "lazy conjugate|view that conj": "Call resolve_conj() on a tensor that comes in, and "
    "conj_physical() for one that goes out.",
    "generator of its own": "Draw the numbers outside, and pass them in.",
    "string that was made from": "Print or log the string as it is, or use item() first.",
    "overlaps|through expand|also seen through|elements share memory": "Write to a clone().",
    "it raised|it catches": "Test for the case beforehand, in place of catching its error.",
    "fully_shard": "The forward of each sharded module is compiled, so nothing need be done.",
}
USUAL = (
    "The other lines are compiled where their source is at hand. To have one graph, move that "
    "line out of the compiled function."
)


def remedy_for(reason: str) -> str:
    found = (remedy for pattern, remedy in REMEDIES.items() if re.search(pattern, reason))
    return next(found, USUAL)
