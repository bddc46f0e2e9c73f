"""Archives of patches: images that the user cut from slides beforehand.

`table` reads the table that `--patches` names, and `folders` makes one from the files' paths for
`--group-patches`. `source` finds a table's files under SOURCE, and opens each slide's patches as one image.
"""
