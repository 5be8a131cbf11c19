// Packs records straight into the open send page. See `Lane` in `outbox.rs`, and `record.rs` for the layout.
import type { Description } from '../binding'
import { RESOLVED } from '../common/promises'
import { LARGE_MESSAGE } from '../receive/placement'
import type { Driver } from '../runtime/driver'

const CURSOR = 0
const LIMIT = 1
const ARMED = 2
/** x86 keeps stores in order by itself, and `Atomics.store` would cost a third of a small send. */
const ORDERS_STORES = process.arch === 'x64'
/** V8 would look `set` up afresh for each message. */
const copy = Uint8Array.prototype.set
const NO_MEMORY = new ArrayBuffer(16)
/**
 * V8 counts memory that it is lent, touched or not, and collects the whole heap for every 64 MB. So a connection sees
 * only the start of its pool, where sparse messages go, until this many have had to go through the addon instead.
 */
const FIRST_VIEW_BYTES = 16 << 10
const MISSES_BEFORE_FULL_VIEW = 512

export class Lane {
  /** What a `send` that was written here returns. It is pending while the event loop is owed a pass. */
  written: Promise<void> = RESOLVED
  readonly #driver: Driver
  readonly #id: number
  readonly #longestMessage: number
  #state: Int32Array
  #bytes: Uint8Array = new Uint8Array(NO_MEMORY)
  #words: Int32Array = new Int32Array(NO_MEMORY)
  /** How much of the pool those show. */
  #viewed = 0
  #misses = 0
  /** Negative while it is closed. */
  #longest = -1

  constructor(driver: Driver, id: number, { maxMessageSize, sendsFromSharedPool }: Description) {
    this.#driver = driver
    this.#id = id
    this.#longestMessage = Math.min(maxMessageSize, LARGE_MESSAGE - 1)
    const state = driver.core.lane(id)
    this.#state = new Int32Array(state ?? NO_MEMORY)
    if (state && sendsFromSharedPool) {
      driver.sharedPages ??= this.#lend(Infinity)
      this.#view(driver.sharedPages)
    } else if (state) {
      this.#view(this.#lend(FIRST_VIEW_BYTES))
    }
    this.setOpen(true)
  }

  #lend(bytes: number): ArrayBuffer {
    return this.#driver.core.pages(this.#id, bytes) ?? new ArrayBuffer(0)
  }

  #view(pages: ArrayBuffer): void {
    this.#bytes = new Uint8Array(pages)
    this.#words = new Int32Array(pages)
    this.#viewed = pages.byteLength | 0
  }

  #miss(): false {
    if (++this.#misses === MISSES_BEFORE_FULL_VIEW) this.#view(this.#lend(Infinity))
    return false
  }

  /** It is closed while messages must not overtake ones that wait. */
  setOpen(isOpen: boolean): void {
    this.#longest = isOpen ? this.#longestMessage : -1
  }

  /** The tag must fit 32 bits. Returns false if the message has to go through the addon. */
  write(data: Uint8Array, tag: number): boolean {
    const { length } = data
    if (length > this.#longest) return false
    const state = this.#state
    const at = state[CURSOR]
    const end = at + 8 + ((length + 7) & ~7)
    if (end > state[LIMIT]) return false
    if (end > this.#viewed) return this.#miss()
    const words = this.#words
    if ((length & 7) !== 0) {
      // Padding must not carry what the page held before.
      words[(end >> 2) - 2] = 0
      words[(end >> 2) - 1] = 0
    }
    words[at >> 2] = length
    words[(at >> 2) + 1] = tag
    // An empty view may be a detached one, which `set` refuses.
    if (length > 0) copy.call(this.#bytes, data, at + 8)
    if (ORDERS_STORES) state[CURSOR] = end
    else Atomics.store(state, CURSOR, end)
    if (state[ARMED] === 0) this.#kick()
    return true
  }

  #kick(): void {
    this.#driver.kick(this.#id)
    // A slow producer may never fill a page, and so never take the long way, which yields.
    if (this.written === RESOLVED && this.#driver.isOverdue()) this.#awaitPass()
  }

  #awaitPass(): void {
    this.written = new Promise((resolve) => {
      this.#driver.soon(() => {
        this.written = RESOLVED
        resolve()
      })
    })
  }

  /** Lets the pool be collected. */
  close(): void {
    this.#state = new Int32Array(NO_MEMORY)
    this.#view(NO_MEMORY)
  }
}
