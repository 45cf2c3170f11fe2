from tilewise.benchmarks.cli import app

app(prog_name="tilewise")
