"""The result type, intervals, plots and the HTML report."""
