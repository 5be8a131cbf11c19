// Takes deliveries from the engine, cuts them into messages, and gives window back as they are read.
import { markAsUntransferable } from 'node:worker_threads'
import type { Driver } from './driver'
import { CHARGE, HAS_MORE, KIND, LENGTH, NEEDS_SLAB, NOTHING, PLACED, RECORDS, TAG } from './mailbox'
import { Queue } from './queue'

const SLAB_BYTES = 16 << 10
const NO_BYTES = new Uint8Array(0)
const NO_WORDS = new Int32Array(0)

/** Node's own way to make a Buffer over existing memory, at half the cost of `subarray`. */
const FastBuffer = (
  Buffer as unknown as { [Symbol.species]: new (memory: ArrayBufferLike, offset: number, length: number) => Buffer }
)[Symbol.species]

interface Delivery {
  kind: number
  memory: ArrayBufferLike
  offset: number
  length: number
  tag: number
  charge: number
}

export class Inbox {
  /** The message that `advance` last came to. A placed one has no data, only a length. */
  data: Buffer | undefined
  length = 0
  tag = 0
  charge = 0
  /** How many messages it has come to. */
  count = 0
  /** The engine may have more. */
  isReadable = true
  /** The peer has a message that waits for more to be read. */
  isPeerBlocked = false
  readonly #driver: Driver
  readonly #id: number
  /** The records that are being cut up. */
  #memory: ArrayBufferLike = NO_BYTES.buffer
  #words: Int32Array = NO_WORDS
  #at = 0
  #end = 0
  #stopAt = 0
  #slab: Uint8Array = NO_BYTES
  #slabWords: Int32Array = NO_WORDS
  #slabUsed = 0
  /** What the engine still had when the connection closed. */
  readonly #left = new Queue<Delivery>()
  #isClosed = false
  /** Window that has been read, and not yet given back. */
  #read = 0
  readonly #readAtOnce: number
  #willGiveBack = false

  constructor(driver: Driver, id: number, window: number) {
    this.#readAtOnce = window >>> 3
    this.#driver = driver
    this.#id = id
  }

  /** Whether the next message is at hand, with no call to the engine. */
  get isInBatch(): boolean {
    return this.#at < this.#end
  }

  get isEmpty(): boolean {
    return !this.isInBatch && !this.isReadable && this.#left.size === 0
  }

  /** Comes to the next message, if there is one. */
  advance(): boolean {
    this.interrupt()
    if (this.#at >= this.#end) {
      const delivery = this.#left.shift() ?? this.#take()
      if (!delivery) return false
      if (delivery.kind !== RECORDS) return this.#comeToWhole(delivery)
      this.#memory = delivery.memory
      this.#words = delivery.memory === this.#slab.buffer ? this.#slabWords : new Int32Array(delivery.memory)
      this.#at = delivery.offset | 0
      this.#end = (delivery.offset + delivery.length) | 0
    }
    const words = this.#words
    const at = this.#at
    let length = words[at >> 2]
    let start = at + 8
    this.tag = words[(at >> 2) + 1] >>> 0
    if (length < 0) {
      length &= 0x7fffffff
      this.tag += words[start >> 2] * 2 ** 32
      start += 8
    }
    this.#at = start + ((length + 7) & ~7)
    this.charge = this.#at - at
    this.count++
    this.data = new FastBuffer(this.#memory, start, length)
    return true
  }

  /**
   * The hot path: calls `listener` with the rest of the batch, until `interrupt` or a tag wider than 32 bits. It keeps
   * nothing in fields that it need not, as each store of a Buffer costs a write barrier.
   */
  callEach<T>(listener: (this: T, data: Buffer, tag: number) => void, self: T): void {
    const words = this.#words
    const memory = this.#memory
    const first = this.#at
    let at = first
    this.#stopAt = this.#end
    try {
      while (at < this.#stopAt) {
        const length = words[at >> 2]
        if (length < 0) break
        const data = new FastBuffer(memory, at + 8, length)
        const tag = words[(at >> 2) + 1] >>> 0
        this.#at = at += 8 + ((length + 7) & ~7)
        this.count++
        listener.call(self, data, tag)
      }
    } finally {
      this.consume(at - first)
    }
  }

  interrupt(): void {
    this.#stopAt = 0
  }

  #comeToWhole({ kind, memory, offset, length, tag, charge }: Delivery): true {
    this.data = kind === PLACED ? undefined : new FastBuffer(memory, offset, length)
    this.length = length
    this.tag = tag
    this.charge = charge
    this.count++
    return true
  }

  #take(): Delivery | undefined {
    if (!this.isReadable) return undefined
    const { hot, mailbox } = this.#driver
    let memory = hot.take(this.#id, this.#slab, this.#slabUsed)
    if (mailbox[KIND] === NEEDS_SLAB) {
      this.#slab = new Uint8Array(SLAB_BYTES)
      this.#slabWords = new Int32Array(this.#slab.buffer)
      this.#slabUsed = 0
      markAsUntransferable(this.#slab.buffer)
      memory = hot.take(this.#id, this.#slab, 0)
    }
    const kind = mailbox[KIND]
    this.isReadable = kind !== NOTHING && mailbox[HAS_MORE] !== 0
    if (kind === NOTHING) return undefined
    const length = mailbox[LENGTH]
    // V8 asks whether young buffers are worth a quick collection only as it allocates one itself. Without this, it would
    // wait for 64 MB of ours and then collect the whole heap.
    if (memory) new ArrayBuffer(1)
    const offset = memory ? 0 : this.#slabUsed | 0
    if (!memory && kind !== PLACED) this.#slabUsed = offset + ((length + 7) & ~7)
    return { kind, memory: memory ?? this.#slab.buffer, offset, length, tag: mailbox[TAG], charge: mailbox[CHARGE] }
  }

  /** Notes that a message has been read. The engine hears of it when enough have been, or when things are quiet. */
  consume(charge: number): void {
    this.#read += charge
    if (this.#read > this.#readAtOnce || (this.isPeerBlocked && !this.isInBatch)) this.giveBack()
    if (!this.#willGiveBack) {
      this.#willGiveBack = true
      this.#driver.whenIdle(this.#atIdle)
    }
  }

  readonly #atIdle = (): void => {
    this.#willGiveBack = false
    this.giveBack()
    // The reader decides how long its messages' memory lives.
    if (!this.isInBatch) {
      this.data = undefined
      this.#memory = NO_BYTES.buffer
      this.#words = NO_WORDS
    }
  }

  giveBack(): void {
    if (this.#read > 0 && !this.#isClosed && this.#driver.core.consume(this.#id, this.#read)) this.#driver.poke()
    this.#read = 0
  }

  /** Takes all that is left, so that the engine can forget the connection. */
  close(): void {
    this.#isClosed = this.isReadable = true
    for (let delivery = this.#take(); delivery; delivery = this.#take()) this.#left.push(delivery)
  }
}
