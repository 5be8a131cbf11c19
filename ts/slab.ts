import { markAsUntransferable } from 'node:worker_threads'

const SLAB_BYTES = 16 << 10
/** Up to this, a loop is quicker than making the view that `set` needs. */
const LOOPED_WORDS = 64

/** Memory that one connection's small deliveries share, as Node's small Buffers share a pool. */
export class Slab {
  memory = new ArrayBuffer(0)
  words = new Int32Array(this.memory)
  #used = 0

  /** Copies in the first `length` bytes of `source`, and returns their offset, which is a multiple of 8. */
  add(source: Int32Array, length: number): number {
    const count = (length + 3) >> 2
    if (this.#used + count > this.words.length) this.#renew()
    const { words } = this
    const at = this.#used
    if (count > LOOPED_WORDS) words.set(source.subarray(0, count), at)
    else for (let index = 0; index < count; index++) words[at + index] = source[index]
    // The rest of the last word may be another connection's.
    if ((length & 3) !== 0) words[at + count - 1] &= (1 << ((length & 3) * 8)) - 1
    this.#used = at + ((count + 1) & ~1)
    return at * 4
  }

  #renew(): void {
    this.memory = new ArrayBuffer(SLAB_BYTES)
    this.words = new Int32Array(this.memory)
    this.#used = 0
    markAsUntransferable(this.memory)
  }
}
