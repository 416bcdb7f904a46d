"""The kinds of tower, a file each. Every `TowerKind` in this folder is found by itself."""
