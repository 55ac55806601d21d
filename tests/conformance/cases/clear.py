from tests.conformance.case import Case

CASES = [
    Case("clear float32 dst=1", exact=True),
    Case("clear float16 dst=3x5x7:last", exact=True, portable=True),
    Case("clear int32 dst=4099:unaligned", exact=True),
    Case("clear float64 dst=300x1001", exact=True, large=True),
]
