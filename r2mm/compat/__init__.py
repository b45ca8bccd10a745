"""All that patches or stands in for OpenMMLab."""
