"""Which files a command may replace: its own, unchanged since it wrote them."""
