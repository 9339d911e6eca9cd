"""One module per stage. Each defines a function with the name of its stage."""
