"""What a run looks like in a browser: its report, its badge, and the page that says how to check it."""
