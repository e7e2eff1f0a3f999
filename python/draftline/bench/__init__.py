"""The measurements behind `draftline bench`."""
