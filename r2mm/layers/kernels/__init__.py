"""How layers are executed. Nothing here changes what they compute."""
