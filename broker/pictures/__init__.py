"""From the files of pictures to tiles of pixels, and their places in a prompt."""
