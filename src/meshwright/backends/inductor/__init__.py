"""`compile=True`: Inductor compiles the parts of a program between its collectives."""
