"""The result file, and all that is drawn from it alone: verdicts, tables, plots and pages."""
