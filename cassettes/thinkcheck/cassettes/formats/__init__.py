"""Read and write recordings. `native` is thinkcheck's format; a reader for another log format belongs in `readers`."""
