"""Finding a checkpoint, reading its headers and naming its layout."""
