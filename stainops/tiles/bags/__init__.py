"""The bags under DEST/features, and whether they still fit the tile index. Nothing here needs an encoder.

`files` reads and writes one bag, and `recipe` is how a folder's bags were made. `states` decides whose each
bag is and whether it is out of date. `folders` applies that to storage, and keeps each folder's table.
"""
