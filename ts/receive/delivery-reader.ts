// Takes deliveries from the engine's inbox, cuts them into messages, and gives window back as they are read.

import { DeliveryKind, Slot } from '../binding'
import * as buffers from '../common/buffers'
import { throwLater } from '../common/errors'
import { Queue } from '../common/queue'
import { now } from '../common/timers'
import type { Driver } from '../runtime/driver'
import { Pacer } from '../runtime/pacer'
import { Slab } from './slab'

const NO_MEMORY = new ArrayBuffer(0)
const NO_WORDS = new Int32Array(NO_MEMORY)

/** A constant, which the compiler need not look up for each message. */
const { copyOf, FastBuffer } = buffers

/** Called as the emitter's method, a listener gets its `this` for nothing, and V8 can inline it. */
export const SOLE_LISTENER = Symbol('sole listener')

export interface HasSoleListener {
  [SOLE_LISTENER](data: Buffer, tag: number): void
}

interface Delivery {
  kind: DeliveryKind
  memory: ArrayBufferLike
  offset: number
  length: number
  tag: number
  charge: number
}

/** The bytes of the messages in these records. Detached memory has none. */
function bytesInRecords(memory: ArrayBufferLike, from: number, to: number): number {
  const words = memory.byteLength === 0 ? NO_WORDS : new Int32Array(memory)
  let bytes = 0
  for (let at = from; at < to && at < memory.byteLength; ) {
    const length = words[at >> 2] & 0x7fffffff
    bytes += length
    at += (words[at >> 2] < 0 ? 16 : 8) + ((length + 7) & ~7)
  }
  return bytes
}

function bytesIn({ kind, memory, offset, length }: Delivery): number {
  const hasRecords = kind === DeliveryKind.Record || kind === DeliveryKind.Batch
  return hasRecords ? bytesInRecords(memory, offset, offset + length) : length
}

export class DeliveryReader {
  /** Of the message that `next` last gave. */
  length = 0
  tag = 0
  charge = 0
  /** When the last delivery that it has taken reached this host, or 0. It is known only on a connection that carries calls. */
  arrivedAt = 0
  /** How many messages it has given. */
  count = 0
  /** The engine may have more. */
  isReadable = true
  /** The peer has a message that waits for more to be read. */
  isPeerBlocked = false
  readonly #driver: Driver
  readonly #id: number
  readonly #slab = new Slab()
  readonly #pacer: Pacer
  /** The records that are being cut up. */
  #memory: ArrayBufferLike = NO_MEMORY
  #words: Int32Array = NO_WORDS
  #at = 0
  #end = 0
  #stopAt = 0
  /** Where the records start in `#memory`, if the addon keeps them as a batch. Otherwise -1. */
  #batchStart = -1
  /** The last memory that several messages were cut from, and `count` before the first of them. */
  #shared: ArrayBufferLike | undefined
  #countBeforeShared = 0
  #countBeforeSlab = 0
  /** Each message gets an ArrayBuffer of its own: the reader detaches them, or the addon keeps nothing any more. */
  #copiesEach = false
  /** A message that has been fetched, and is not a record. */
  #whole: Delivery | undefined
  /** What the engine still had when the connection closed. */
  readonly #leftAtClose = new Queue<Delivery>()
  #isClosed = false
  /** Window that has been read, and not yet given back. */
  #unreportedCharge = 0
  readonly #giveBackAt: number
  #willGiveBack = false

  constructor(driver: Driver, id: number, window: number) {
    this.#giveBackAt = window >>> 3
    this.#driver = driver
    this.#id = id
    this.#pacer = new Pacer(driver)
  }

  /** Whether the next message is a record at hand, which needs no call to the engine. */
  get isInBatch(): boolean {
    return this.#at < this.#end
  }

  /**
   * Whether the reader must let the event loop run before it reads on in this batch. A slow reader can take minutes over
   * one batch, so what it has read is given back then: that is how its peer knows that it moves.
   */
  mustYield(): boolean {
    const isOverdue = this.#at < this.#end && this.#pacer.isOverdue()
    if (isOverdue) this.giveBack()
    return isOverdue
  }

  get isEmpty(): boolean {
    return !this.isInBatch && !this.#whole && !this.isReadable && this.#leftAtClose.size === 0
  }

  /** Whether there is a message for `next`. */
  get hasNext(): boolean {
    return this.#at < this.#end || this.#whole !== undefined
  }

  /** Of the messages that it has taken from the engine, and not yet given. */
  get unreadBytes(): number {
    let bytes = bytesInRecords(this.#memory, this.#at, this.#end) + (this.#whole?.length ?? 0)
    for (const delivery of this.#leftAtClose.values()) bytes += bytesIn(delivery)
    return bytes
  }

  /** Takes a delivery from the engine, unless a message is at hand. */
  fetch(): void {
    if (this.hasNext) return
    this.#checkShared()
    const delivery = this.#leftAtClose.size > 0 ? this.#leftAtClose.shift() : this.#take()
    if (delivery?.kind !== DeliveryKind.Record && delivery?.kind !== DeliveryKind.Batch) {
      this.#whole = delivery
      return
    }
    this.#cutFrom(delivery.memory, delivery.offset, delivery.offset + delivery.length)
    this.#batchStart = delivery.kind === DeliveryKind.Batch && !this.#isClosed ? delivery.offset | 0 : -1
    if (this.#batchStart >= 0 && delivery.memory !== this.#slab.memory) {
      this.#shared = delivery.memory
      this.#countBeforeShared = this.count
    }
  }

  #cutFrom(memory: ArrayBufferLike, at: number, end: number): void {
    this.#memory = memory
    this.#words = memory === this.#slab.memory ? this.#slab.words : new Int32Array(memory)
    this.#at = at | 0
    this.#end = end | 0
  }

  /** Goes on from a copy of the batch that no reader has seen. */
  #cutFromCopy(): void {
    const copy = new Uint8Array(this.#end - this.#batchStart)
    this.#driver.fastCalls.forgetBatch(this.#id, copy)
    this.#cutFrom(copy.buffer, this.#at - this.#batchStart, copy.length)
    this.#batchStart = -1
    this.#copiesEach = true
  }

  /** Node 20 cannot forbid detaching an ArrayBuffer, as a web byte stream does. So it is noticed afterwards. */
  #checkShared(): void {
    if (this.#shared?.byteLength === 0) this.#handleDetached(this.count - this.#countBeforeShared)
    this.#shared = undefined
    if (this.#slab.isDetached) {
      this.#slab.discard()
      this.#handleDetached(this.count - this.#countBeforeSlab)
    }
  }

  #handleDetached(messagesGiven: number): void {
    if (!this.#copiesEach && messagesGiven > 1) {
      const why = "a received message's ArrayBuffer was detached, which emptied the earlier messages that shared it"
      process.emitWarning(`${why}; copy a message before you transfer it`, 'WeftWarning')
    }
    this.#copiesEach = true
  }

  /** The message that has been fetched. A placed one has no data, only a length. */
  next(): Buffer | undefined {
    this.interrupt()
    if (this.#batchStart >= 0 && this.#words.length === 0) {
      this.#checkShared()
      this.#cutFromCopy()
    }
    this.count++
    if (this.#whole) return this.#nextWhole(this.#whole)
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
    const data = new FastBuffer(this.#memory, start, length)
    this.#releaseIfExhausted()
    return this.#copiesEach ? copyOf(data) : data
  }

  #nextWhole({ kind, memory, offset, length, tag, charge }: Delivery): Buffer | undefined {
    this.#whole = undefined
    this.length = length
    this.tag = tag
    this.charge = charge
    if (kind === DeliveryKind.Placed) return undefined
    const data = new FastBuffer(memory, offset, length)
    return this.#copiesEach && length < memory.byteLength ? copyOf(data) : data
  }

  /**
   * The hot path: calls the listener with the rest of the batch, until `interrupt`, a tag wider than 32 bits, a
   * detach or the end of its time. Returns whether it called at all. V8 makes Buffers a third slower inside a `try`, so no
   * caller may have one around this.
   */
  callEach(target: HasSoleListener): boolean {
    const words = this.#words
    const memory = this.#memory
    const pacer = this.#pacer
    const first = this.#at
    let at = first
    this.#stopAt = this.#copiesEach ? 0 : this.#end
    while (at < this.#stopAt) {
      const length = words[at >> 2]
      // A negative length marks a wide tag, and detached memory gives undefined.
      if (!(length >= 0)) break
      const data = new FastBuffer(memory, at + 8, length)
      const tag = words[(at >> 2) + 1] >>> 0
      this.#at = at += 8 + ((length + 7) & ~7)
      this.count++
      try {
        target[SOLE_LISTENER](data, tag)
      } catch (error) {
        throwLater(error)
      }
      if (at < this.#stopAt && pacer.isOverdue()) break
    }
    this.#releaseIfExhausted()
    this.consume(at - first)
    return at > first
  }

  interrupt(): void {
    this.#stopAt = 0
  }

  /** If each of a thousand connections kept its last batch, only a full garbage collection would free them. */
  #releaseIfExhausted(): void {
    if (this.#at < this.#end) return
    if (this.#batchStart >= 0) this.#driver.fastCalls.forgetBatch(this.#id, undefined)
    this.#batchStart = -1
    if (this.#memory === this.#slab.memory) return
    this.#memory = NO_MEMORY
    this.#words = NO_WORDS
  }

  #take(): Delivery | undefined {
    if (!this.isReadable) return undefined
    const { fastCalls, results } = this.#driver
    const slab = this.#slab
    const offset = slab.reserve()
    if (offset === 0) this.#countBeforeSlab = this.count
    this.#driver.offerCollection()
    const memory = fastCalls.takeDelivery(this.#id, slab.bytes, offset)
    const kind = results[Slot.DeliveryKind]
    this.isReadable = kind !== DeliveryKind.Nothing && results[Slot.HasMoreDeliveries] !== 0
    if (kind === DeliveryKind.Nothing) return undefined
    const length = results[Slot.DeliveryLength]
    const ageMs = results[Slot.DeliveryAgeNanoseconds] / 1e6
    this.arrivedAt = ageMs > 0 ? now() - ageMs : 0
    if (memory) this.#driver.hasNewExternalBuffers = true
    else if (kind !== DeliveryKind.Placed) slab.keep(length)
    return {
      kind,
      memory: memory ?? slab.memory,
      offset: memory ? 0 : offset,
      length,
      tag: results[Slot.DeliveryTag],
      charge: results[Slot.DeliveryCharge],
    }
  }

  /** Notes that a message has been read. The engine hears of it when enough have been, or when things are quiet. */
  consume(charge: number): void {
    this.#unreportedCharge += charge
    if (this.#unreportedCharge > this.#giveBackAt || (this.isPeerBlocked && !this.isInBatch)) this.giveBack()
    if (!this.#willGiveBack) {
      this.#willGiveBack = true
      this.#driver.whenIdle(this.#atIdle)
    }
  }

  readonly #atIdle = (): void => {
    this.#willGiveBack = false
    if (!this.isInBatch) this.#checkShared()
    this.giveBack()
  }

  giveBack(): void {
    if (this.#unreportedCharge > 0 && !this.#isClosed) this.#driver.consume(this.#id, this.#unreportedCharge)
    this.#unreportedCharge = 0
  }

  /** Takes all that is left, so that the engine can forget the connection. */
  close(): void {
    this.#checkShared()
    if (this.#batchStart >= 0) this.#cutFromCopy()
    // No reader has seen the slab that comes next.
    this.#slab.discard()
    this.#isClosed = this.#copiesEach = this.isReadable = true
    for (let delivery = this.#take(); delivery; delivery = this.#take()) this.#leftAtClose.push(delivery)
    this.#driver.fastCalls.forgetBatch(this.#id, undefined)
  }
}
