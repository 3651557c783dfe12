"""The report on a hero run, and the charts that it shares with the browser."""

from marin.report.mixture import mixture_report
from marin.report.stages import stage_report, stage_table
from marin.report.step import closing_table, read_report, report

__all__ = ["closing_table", "mixture_report", "read_report", "report", "stage_report", "stage_table"]
