"""What serving costs, and how it holds up, through real processes."""
