"""What several instances share through Redis."""
