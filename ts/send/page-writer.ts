// Packs records straight into a connection's open page. The crate's `connection/send/cursor.rs` says how they are handed
// over, and `protocol/record.rs` has their layout.
import { CursorWord, type Description, Size } from '../binding'
import { sizeOf } from '../common/checks'
import { RESOLVED } from '../common/promises'
import { now } from '../common/timers'
import type { Driver } from '../runtime/driver'
import { LONGEST_BURST_MS } from '../runtime/pacer'

/** x86 keeps stores in order by itself, and `Atomics.store` would cost a third of a small send. */
const ORDERS_STORES = process.arch === 'x64'
/** V8 would look `set` up afresh for each message. */
const copy = Uint8Array.prototype.set
const NO_MEMORY = new ArrayBuffer(16)
/**
 * V8 counts external memory, touched or not, and collects the whole heap for every 64 MB. So a connection sees
 * only the start of its pool at first, and then twice as much as it has needed. Sparse messages stay near the start.
 * The first view is outgrown before V8 optimises `write`, which would have to be compiled again for a new branch.
 */
const FIRST_VIEW_BYTES = 2 << 10

export class PageWriter {
  /** What a `send` that was written here returns. It is pending while JavaScript should yield to the event loop. */
  written: Promise<void> = RESOLVED
  /** A loop has long ignored that it should yield, so the next `trySend` is to say no, and to clear this. */
  isRefusalDue = false
  #refuseAt = Infinity
  readonly #driver: Driver
  readonly #id: number
  readonly #maxLengthWhenEnabled: number
  #cursor: Int32Array
  #bytes: Uint8Array = new Uint8Array(NO_MEMORY)
  #words: Int32Array = new Int32Array(NO_MEMORY)
  /** How much of the pool those show. */
  #viewed = 0
  /** Negative while it is disabled. */
  #maxLength = -1

  constructor(driver: Driver, id: number, { maxMessageSize, sendsFromSharedPool }: Description) {
    this.#driver = driver
    this.#id = id
    this.#maxLengthWhenEnabled = Math.min(maxMessageSize, Size.LargeMessage - 1)
    const cursor = driver.core.connections.pageCursor(id)
    this.#cursor = new Int32Array(cursor ?? NO_MEMORY)
    if (cursor && sendsFromSharedPool) {
      driver.sharedSendPool ??= this.#poolMemory(Infinity)
      this.#view(driver.sharedSendPool)
    } else if (cursor) {
      this.#view(this.#poolMemory(FIRST_VIEW_BYTES))
    }
    this.setEnabled(true)
  }

  #poolMemory(bytes: number): ArrayBuffer {
    return this.#driver.core.connections.sendPool(this.#id, bytes) ?? new ArrayBuffer(0)
  }

  #view(pages: ArrayBuffer): void {
    this.#bytes = new Uint8Array(pages)
    this.#words = new Int32Array(pages)
    this.#viewed = pages.byteLength | 0
  }

  /** It is disabled while messages must not overtake ones that wait. */
  setEnabled(isEnabled: boolean): void {
    this.#maxLength = isEnabled ? this.#maxLengthWhenEnabled : -1
  }

  /** `write`, for any message. */
  tryWrite(data: Uint8Array | Uint8Array[], tag: number): boolean {
    if (tag >>> 0 !== tag) return false
    return Array.isArray(data) ? this.#writeParts(data, tag) : this.write(data, tag)
  }

  #writeParts(data: Uint8Array[], tag: number): boolean {
    const length = sizeOf(data)
    let at = this.#beginRecord(length, tag)
    if (at < 0) return false
    for (const part of data) {
      if (part.length > 0) copy.call(this.#bytes, part, at)
      at += part.length
    }
    this.#endRecord(at)
    return true
  }

  /** The tag must fit 32 bits. Returns false if the message has to go through the addon. */
  write(data: Uint8Array, tag: number): boolean {
    const { length } = data
    const at = this.#beginRecord(length, tag)
    if (at < 0) return false
    // An empty view may be a detached one, which `set` refuses.
    if (length > 0) copy.call(this.#bytes, data, at)
    this.#endRecord(at + length)
    return true
  }

  /** Returns where the record's bytes go, or -1 if the page has no room for it. */
  #beginRecord(length: number, tag: number): number {
    if (length > this.#maxLength) return -1
    const cursor = this.#cursor
    const at = cursor[CursorWord.Position]
    const end = at + 8 + ((length + 7) & ~7)
    if (end > cursor[CursorWord.Limit]) return -1
    if (end > this.#viewed) {
      this.#view(this.#poolMemory(2 * end))
      return -1
    }
    const words = this.#words
    if ((length & 7) !== 0) {
      // Padding must not carry what the page held before.
      words[(end >> 2) - 2] = 0
      words[(end >> 2) - 1] = 0
    }
    words[at >> 2] = length
    words[(at >> 2) + 1] = tag
    return at + 8
  }

  #endRecord(lastByteEnd: number): void {
    const cursor = this.#cursor
    const end = (lastByteEnd + 7) & ~7
    if (ORDERS_STORES) cursor[CursorWord.Position] = end
    else Atomics.store(cursor, CursorWord.Position, end)
    if (cursor[CursorWord.Corked] === 0) this.#sendPacked()
  }

  get isCorked(): boolean {
    return this.#cursor[CursorWord.Corked] !== 0
  }

  /** For a burst that is known of in advance, so that not even its first message leaves alone. */
  cork(): void {
    if (!this.isCorked) this.#driver.cork(this.#id)
  }

  #sendPacked(): void {
    this.#driver.sendPacked(this.#id)
    // `Sender.send` yields to the event loop, but a slow producer may never fill a page and so never reach it.
    if (this.written === RESOLVED) {
      if (this.#driver.shouldYield()) this.#awaitIteration()
    } else if (now() > this.#refuseAt) {
      this.isRefusalDue = true
      this.#refuseAt = Infinity
    }
  }

  #awaitIteration(): void {
    this.#refuseAt = now() + LONGEST_BURST_MS
    this.written = new Promise((resolve) => {
      this.#driver.soon(() => {
        this.written = RESOLVED
        this.isRefusalDue = false
        resolve()
      })
    })
  }

  /** Lets the pool be collected. */
  close(): void {
    this.#cursor = new Int32Array(NO_MEMORY)
    this.#view(NO_MEMORY)
  }
}
