"""The networks of ``r2mm.models`` as mmdet components, with their assignment and losses."""
