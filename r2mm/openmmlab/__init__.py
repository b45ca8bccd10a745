"""Our parts as OpenMMLab components, and all that patches or stands in for its packages."""
