"""Shows how a long command is getting on, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

# Where there is no terminal to draw a bar on, a line is written for each such share of a step.
LINES_PER_STEP = 10


@contextmanager
def showing() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function that takes what is going on, the bytes that are done, and their total."""
    console, written = Console(stderr=True), None
    columns = BarColumn(), DownloadColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")

        def show(step: str, done: int, total: int) -> None:
            nonlocal written
            bar.update(task, description=step, completed=done, total=total)
            reached = step, LINES_PER_STEP * done // max(total, 1)
            if not console.is_terminal and reached != written:
                console.out(f"{step}: {100 * done // total}%" if total else step, highlight=False)
                written = reached

        yield show
