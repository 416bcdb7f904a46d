"""The families that only this engine runs, through the classes of mlx-lm."""
