"""Holds what ctypes assumes of a library against that library's own header."""

import subprocess


def _gcc(header, source, *flags):
    command = ["gcc", *flags, "-include", "stddef.h", "-include", header, "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_in_c(header, values, *flags):
    """`values` has a number for each expression."""
    lines = (f'_Static_assert({name} == {value}, "{name}");' for name, value in values.items())
    _gcc(header, "\n".join(lines), "-fsyntax-only", *flags)


def assert_symbols(header, names, *flags):
    """Each is a function, and not a macro that stands for a newer one's name."""
    assert names
    used = f"void *functions[] = {{{', '.join(names)}}};"
    _gcc(header, used, "-fsyntax-only", *flags)
    assert _gcc(header, used, "-E", "-P", *flags).splitlines()[-1] == used
