"""One file for each format of labels, and what they share."""
