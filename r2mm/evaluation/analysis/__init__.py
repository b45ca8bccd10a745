"""What `r2mm analyze` measures and draws."""
