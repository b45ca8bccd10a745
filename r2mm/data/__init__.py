"""Reading, resizing and augmenting images and their labels."""
