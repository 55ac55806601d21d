"""Sizes and strides that are whole numbers of 16-byte vectors, which take paths of their own on a GPU."""

from tests.conformance.case import Case
from tests.conformance.cases.relayout import bits, small

CASES = [
    Case("relayout uint8 src=2x3x8x30:last", bits, portable=True),
    Case("relayout uint8 src=2x3x8x30 dst=2x3x8x30:last", bits),
    Case("relayout float64 src=3x5x34@200,1,5", bits),
    Case("relayout float16 src=2x7x3x8@512,64,16,1 dst=2x7x3x8:last", bits),
    Case("relayout uint8 src=2x3x8x9:last dst=2x3x8x9:float16 blend=2,1", small, exact=True),
    Case("relayout float16 src=2x3x8x44 dst=2x3x8x44@1056,352,1,8", bits),
    Case("relayout float16 src=40x24x2@2,80,1", bits),
    Case("relayout float32 src=2x72x38:last dst=2x72x38:float16"),
    Case("binary float16 a=2x5x4x8 b=5x1x1 op=add"),
    Case("binary float32 a=2x1x1 b=2x5x4 op=mul"),
    Case("activation_backward float16 dy=2x24x4x8 x=2x24x4x8:last kind=silu"),
    Case("lrn float16 x=2x11x3x4 size=4 alpha=0.9"),
    Case("lrn_backward float32 dy=2x11x3x4 x=2x11x3x4 size=4 alpha=0.9"),
    Case("lrn float32 x=2x12x3:last size=6,1 alpha=0.9"),
    Case("lrn_backward float16 dy=2x24x3@0,0,0 x=2x24x3:last size=6 alpha=0.9"),
    Case("lrn_backward float16 dy=3x4x3x5:last x=3x4x3x5:last size=1,0 alpha=0.9 mode=within"),
]
