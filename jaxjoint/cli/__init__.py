"""The `jaxjoint` command. Slow imports are deferred until a subcommand runs, so that --help returns immediately."""

import gc

from jaxjoint.cli import commands, decision_commands, validation_commands
from jaxjoint.cli.app import app
from jaxjoint.garbage_collection import raised_gc_threshold

__all__ = ["app", "commands", "decision_commands", "main", "validation_commands"]  # Each module registers subcommands.


@raised_gc_threshold()
def main() -> None:
    """Run the command-line application."""
    try:
        app(prog_name="jaxjoint")
    finally:
        gc.freeze()  # Otherwise the garbage collector traverses every object again at interpreter shutdown.
