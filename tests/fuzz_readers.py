"""Fuzz one reader with atheris: `python tests/fuzz_readers.py TARGET -max_total_time=60`."""

import sys

import atheris

with atheris.instrument_imports(include=["thinkcheck"]):
    from support.fuzzing.targets import TARGETS

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"TARGET must be one of: {', '.join(TARGETS)}")
    target = TARGETS[sys.argv.pop(1)]
    atheris.Setup([*sys.argv, "-max_len=64", "-len_control=0", "-timeout=20"], target)
    atheris.Fuzz()
