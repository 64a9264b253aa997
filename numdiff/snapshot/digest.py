"""A tensor's digest: of its dtype and shape too, since a changed header leaves the bytes alone."""

from numdiff.arrays import Array


def digest(array: Array) -> str:
    import xxhash

    state = xxhash.xxh3_128(f"{array.dtype.name}[{','.join(map(str, array.shape))}]".encode())
    for block in array.blocks():
        state.update(block.data)
    return f"xxh3-128:{state.hexdigest()}"
