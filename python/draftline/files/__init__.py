"""Model files: finding, downloading, converting and writing them."""
