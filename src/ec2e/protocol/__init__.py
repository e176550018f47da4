"""Values that cross a boundary: messages, manifests, key names and failures. No I/O."""
