DIGEST: int
APPLY: int
MERGE: int
INSTALL: int
PUBLISH: int
PUBLISH_FP8: int
TO_STEPS: int
FROM_STEPS: int
DIGEST_MAPPED: int
APPLY_MAPPED: int
WRITE_MAPPED: int

def loops() -> tuple[str, ...]: ...
def run(
    kind: int,
    loops: int,
    count: int,
    arguments: memoryview,
    results: memoryview,
    out_address: int,
    threads: int,
    /,
) -> None: ...
