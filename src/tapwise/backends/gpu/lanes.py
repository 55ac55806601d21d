"""A thread's registers as a tuple. Taking a vector apart into one, or putting it together, costs no instruction."""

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
def pack(columns):
    """The reverse, for a power of two of them."""
    if len(columns) == 1:
        return columns[0]
    else:
        low, high = pack(columns[: len(columns) // 2]), pack(columns[len(columns) // 2 :])
        return tl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], len(columns))


@triton.jit
def added(first, second):
    """The sums of two tuples of blocks, of equal length."""
    sums: tl.tuple = ()
    for k in tl.static_range(len(second)):
        sums += (first[k] + second[k],)
    return sums
