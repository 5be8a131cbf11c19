import { Size } from '../binding'
import { sharedMemory } from '../common/buffers'

const SLAB_BYTES = 16 << 10

const NO_BYTES = new Uint8Array(0)

/** Memory that one connection's small deliveries share, as Node's small Buffers share a pool. */
export class Slab {
  memory = new ArrayBuffer(0)
  bytes = new Uint8Array(this.memory)
  words = new Int32Array(this.memory)
  #used = 0

  get isDetached(): boolean {
    return this.#used > 0 && this.bytes.length === 0
  }

  /** The next delivery goes into new memory. */
  discard(): void {
    this.bytes = NO_BYTES
    this.#used = 0
  }

  /** Returns an offset with room for any small delivery. It is a multiple of 8. */
  reserve(): number {
    if (this.#used + Size.SmallDelivery > this.bytes.length) this.#renew()
    return this.#used
  }

  /** Notes that so many bytes have been put there. */
  keep(length: number): void {
    this.#used += (length + 7) & ~7
  }

  #renew(): void {
    this.memory = sharedMemory(SLAB_BYTES)
    this.bytes = new Uint8Array(this.memory)
    this.words = new Int32Array(this.memory)
    this.#used = 0
  }
}
