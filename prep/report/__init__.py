"""What the job found, as a page and a CSV for people."""
