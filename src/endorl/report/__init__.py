"""HTML reports, terminal output, figures and videos."""
