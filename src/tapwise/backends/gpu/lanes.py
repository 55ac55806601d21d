"""Taking a thread's vector apart into named registers, and putting it together again. Neither costs an instruction."""

import triton
import triton.language as tl


@triton.jit
def unpack(vectors):
    """The columns of a (threads, lanes) block, as a tuple of (threads, 1) blocks."""
    if vectors.shape[1] == 1:
        return (vectors,)
    else:
        low, high = tl.split(vectors.reshape(vectors.shape[0], 2, vectors.shape[1] // 2).permute(0, 2, 1))
        return unpack(low) + unpack(high)


@triton.jit
def pack(columns, FIRST: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr = 1):
    """The block of `COUNT` columns, a power of two, that are `STEP` apart."""
    if COUNT == 1:
        return columns[FIRST]
    else:
        even, odd = pack(columns, FIRST, COUNT // 2, 2 * STEP), pack(columns, FIRST + STEP, COUNT // 2, 2 * STEP)
        return tl.join(even, odd).reshape(even.shape[0], COUNT)
