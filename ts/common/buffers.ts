/** Node's own way to make a Buffer over existing memory, at half the cost of `subarray`. */
export const FastBuffer = (
  Buffer as unknown as { [Symbol.species]: new (memory: ArrayBufferLike, offset: number, length: number) => Buffer }
)[Symbol.species]
