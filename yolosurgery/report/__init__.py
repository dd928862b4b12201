"""Reports as people read them: the sentences for the judge's findings, the terminal's tables, and the HTML page."""
