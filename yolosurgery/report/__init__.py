"""The HTML page, and the sentences that it shares with the terminal."""
