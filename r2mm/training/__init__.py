"""From a config and a folder to a finished run, on mmengine's Runner."""
