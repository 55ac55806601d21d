"""The public functions, called as users call them. Shapes repeat, as each new kernel variant costs compile time."""
