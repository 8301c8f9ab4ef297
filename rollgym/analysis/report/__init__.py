"""What happened in some runs: statistics, comparisons, findings, and a page that shows them."""
