"""What the commands do, on mmengine's Runner."""
