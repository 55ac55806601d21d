"""The `tapwise` command. Each subcommand has a file."""

import typer

from tapwise.cli import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(bench.bench)


@app.callback()
def main() -> None:
    """Fast neural-network primitives."""
