"""Choose a remedy, and apply it to the live step."""
