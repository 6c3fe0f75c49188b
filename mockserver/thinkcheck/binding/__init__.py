"""How thinking blocks are bound to their prefix: canonical form, signatures and the check. No I/O."""
