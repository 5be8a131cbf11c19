import { markAsUntransferable } from 'node:worker_threads'

/** Node's own way to make a Buffer over existing memory, at half the cost of `subarray`. */
export const FastBuffer = (
  Buffer as unknown as { [Symbol.species]: new (memory: ArrayBufferLike, offset: number, length: number) => Buffer }
)[Symbol.species]

const POOL_BYTES = 16 << 10

/** Copies bytes into an ArrayBuffer of their own. */
export function copyOf(bytes: Uint8Array): Buffer {
  const copy = Buffer.allocUnsafeSlow(bytes.length)
  copy.set(bytes)
  return copy
}

/** Copies the parts one after another into `target`, which they fill. */
export function gather(parts: readonly Uint8Array[], target: Buffer): Buffer {
  let at = 0
  for (const part of parts) {
    target.set(part, at)
    at += part.length
  }
  return target
}

/** Memory that several Buffers will share, so that none of them may transfer it. */
export function sharedMemory(length: number): ArrayBuffer {
  const memory = new ArrayBuffer(length)
  // Bun has it only as a function that throws.
  if (!process.versions.bun) markAsUntransferable(memory)
  return memory
}

/**
 * Cuts small Buffers from shared memory, as `Buffer.allocUnsafe` does. Node's own pool is not used, because any pooled
 * Buffer in the process shows all of that pool through its `buffer`, and would show one peer's data to another.
 */
export class BufferPool {
  #memory = new ArrayBuffer(0)
  #used = 0

  /** The Buffer starts at a multiple of 8. A large one may have anything in it. */
  allocate(length: number): Buffer {
    if (length > POOL_BYTES / 4) return Buffer.allocUnsafeSlow(length)
    if (this.#used + length >= this.#memory.byteLength) {
      this.#memory = sharedMemory(POOL_BYTES)
      this.#used = 0
    }
    const bytes = new FastBuffer(this.#memory, this.#used, length)
    this.#used += (length + 7) & ~7
    return bytes
  }

  copy(bytes: Uint8Array): Buffer {
    const copy = this.allocate(bytes.length)
    // An empty view may be a detached one, which `set` refuses.
    if (bytes.length > 0) copy.set(bytes)
    return copy
  }

  concat(parts: readonly Uint8Array[]): Buffer {
    return gather(parts, this.allocate(parts.reduce((length, part) => length + part.length, 0)))
  }

  /** As UTF-8. */
  encode(text: string): Buffer {
    const bytes = this.allocate(Buffer.byteLength(text))
    bytes.write(text)
    return bytes
  }
}

/** For bytes that are on their way to a peer. No Buffer from this pool is ever given to a user. */
export const OUTGOING = new BufferPool()
