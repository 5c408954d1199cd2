"""NumPy inside a compiled function. NumPy itself does the work, as steps of the plan."""
