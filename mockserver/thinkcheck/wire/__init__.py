"""The Messages API as it appears on the wire: schema, models, errors and stream events. No I/O."""
