"""Studies: experiments over seeds, with significance tests, tables, figures and a report."""
