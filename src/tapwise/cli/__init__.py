"""The `tapwise` command. Each subcommand has a file."""

import typer

from tapwise.cli import bench, cache, explain, info, tune

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (explain.explain, tune.tune, bench.bench, info.info):
    app.command()(command)
app.add_typer(cache.app, name="cache")


@app.callback()
def main() -> None:
    """Fast neural-network primitives."""
