"""Supply what a recording lacks: the origin of a signature, the cause of an error, or thinking itself."""
