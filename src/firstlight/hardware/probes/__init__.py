"""Scripts that `hardware.child` runs in another process.

Each stands alone on the standard library of Python 3.6, because the interpreter may not be ours.
Each prints a fact as soon as it has it, so that a crash loses only what would have followed.
"""
