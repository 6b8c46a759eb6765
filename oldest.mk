# Proves the floors of the dependencies.
