"""Finds the products of an optimizer, such as Muon or Shampoo, which work on finished gradients.

An error there goes straight into the update, and iterations such as Newton-Schulz's enlarge it.
"""

from jax.core import ShapedArray

from jax_cutlass._fusion.analysis.whole_program import Step, WholeProgram, reachable


def products_of_optimizers(program: WholeProgram) -> list[Step]:
    """Returns those outside any `grad` that read what follows from a gradient.

    That ends where an update is added to the parameters. A product of new parameters and data is a
    forward pass again, but one of parameters alone, as when they are made orthogonal, is not.
    """
    outside = [step for step in program.steps if not step.is_differentiated]
    gradients = {value for step in program.steps if step.is_backward for value in step.outputs}
    products = [step for step in program.products if not step.is_differentiated]
    if not gradients or not products:
        return []
    read = (value for step in program.steps if step.is_differentiated for value in step.inputs)
    parameters = set(map(program.origin, read)) - gradients

    # For each parameter, the last sum that reads it. An earlier one may be weight decay.
    last = {
        parameter: step
        for step in outside
        if step.name in ("add", "sub")
        for parameter in parameters.intersection(map(program.origin, step.inputs))
    }
    later, sums = program.edges(), set(last.values())
    for step in outside:
        if step in sums:
            continue
        # An equation may also write to a reference among its inputs.
        references = [value for value in step.inputs if type(value[1].aval) is not ShapedArray]
        for value in step.inputs:
            later[value] += [*step.outputs, *references]
    updates = reachable(gradients, later)
    updated = {step.outputs[0] for step in sums if not updates.isdisjoint(step.inputs)}
    found = [step for step in products if updated.issuperset(map(program.origin, step.factors))]
    updates |= reachable((value for step in found for value in step.outputs), later)
    return [step for step in products if not updates.isdisjoint([*step.factors, *step.outputs])]
